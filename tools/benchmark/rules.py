"""Each rule by itself against what stock does for the same call, which is mostly to loop."""

import statistics
from collections.abc import Iterable, Iterator

import torch
from torch.utils._pytree import tree_leaves

import batchrules
from batchrules._torch import dispatcher
from batchrules.core import registry
from tools.benchmark.jobs import contenders_for, growth
from tools.benchmark.measure import Contender, race_each
from tools.benchmark.table import Row, chosen, ratio
from tools.benchmark.workloads import Workload
from tools.rule_examples import LARGE, SMALL, Example, all_examples

BATCH = 64
# There are hundreds of rules, and their calls are short.
_SECONDS_PER_TURN, _RULES_PER_TURN = 0.002, 6


def rules(pattern: str) -> Iterator[Row]:
    """Stock's time over ours for each rule at batch size 64, on small and on large slices."""
    examples = _examples()
    names = list(chosen(examples, pattern))
    gains: dict[str, list[tuple[float, float]]] = {}
    for start in range(0, len(names), _RULES_PER_TURN):
        some = {name: examples[name] for name in names[start : start + _RULES_PER_TURN]}
        for name, against, pair in _raced(some):
            gains.setdefault(against, []).append(pair)
            yield _row(name, against, pair)
    for against, pairs in sorted(gains.items()):
        for label, summary in (("least", min), ("geometric mean", statistics.geometric_mean)):
            yield _row(f"{label} of {len(pairs)}", against, map(summary, zip(*pairs, strict=True)))


def rule_scaling(pattern: str) -> Iterator[Row]:
    """How each rule's time and peak memory grow from batch size 64 to 640."""
    examples = _examples()
    for name in chosen(examples, pattern):
        yield {"rule": name, **growth(_job(examples[name], LARGE // 4), _SECONDS_PER_TURN)}


def _row(name: str, against: str, gains: Iterable[float]) -> Row:
    small, large = map(ratio, gains)
    return {"rule": name, "against": against, "small": small, "large": large}


def _examples() -> dict[str, Example]:
    registry.load_families()
    families = {entry.op: entry.family for entry in registry.entries() if entry.kind == "rewrite"}
    families |= {entry.op: entry.family for entry in registry.entries() if entry.kind == "rule"}
    runnable = (e for e in all_examples() if e.op in families and e.context is None)
    return {f"{families[e.op]} {e}": e for e in runnable}


def _job(example: Example, n: int) -> Workload:
    with batchrules.installed():
        call = example.call(n)
        writes = call.writes

    def results(*tensors: torch.Tensor) -> list[torch.Tensor]:
        if writes:
            tensors = tuple(tensor.clone() for tensor in tensors)
        return [leaf for leaf in tree_leaves(call.on(*tensors)) if isinstance(leaf, torch.Tensor)]

    batch = tuple(torch.stack([tensor.detach()] * BATCH) for tensor in call.tensors)
    return Workload(results, batch, (0,) * len(batch))


def _raced(examples: dict[str, Example]) -> Iterator[tuple[str, str, tuple[float, float]]]:
    ways, races = {}, []
    for name, example in examples.items():
        small, large = (_job(example, n) for n in (SMALL, LARGE))
        with Contender(small.looped, with_rules=True).turn():
            expected = small.looped()
        if Contender(small.looped).fault(expected):
            continue  # A derivative that stock lacks or gets wrong: there is nothing to time.
        (few, fault), (many, _) = contenders_for(small), contenders_for(large)
        ways[name] = "a Python loop" if fault else _stock_way(small)
        races += ({"baseline": c.get("stock", c["loop"]), "ours": c["ours"]} for c in (few, many))
    times = race_each(races, _SECONDS_PER_TURN, settles=True) if races else []
    gains = [each["baseline"] / each["ours"] for each in times]
    return zip(ways, ways.values(), zip(gains[::2], gains[1::2], strict=True), strict=True)


def _stock_way(job: Workload) -> str:
    try:
        with dispatcher.fallback_disabled():
            job.vmapped()
    except RuntimeError:
        return "stock's loop"
    return "stock's rule"
