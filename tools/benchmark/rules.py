"""Each rule by itself against what stock does for the same call, which is mostly to loop."""

import statistics
from collections.abc import Iterable, Iterator

import torch
from torch.utils._pytree import tree_leaves

import batchrules
from batchrules._torch import dispatcher
from batchrules.core import registry
from tools.benchmark.jobs import contenders_for, growth
from tools.benchmark.measure import Contender, race
from tools.benchmark.table import Row, chosen, ratio
from tools.benchmark.workloads import Workload
from tools.rule_examples import LARGE, SMALL, Example, all_examples

BATCH = 64
# There are hundreds of rules, and their calls are short.
_SECONDS_PER_TURN = 0.002


def rules(pattern: str) -> Iterator[Row]:
    """Stock's time over ours for each rule at batch size 64, on small and on large slices."""
    examples = _examples()
    gains: dict[str, list[tuple[float, float]]] = {}
    for name in chosen(examples, pattern):
        small, large = (_job(examples[name], n) for n in (SMALL, LARGE))
        with Contender(small.looped, with_rules=True).turn():
            expected = small.looped()
        if Contender(small.looped).fault(expected):
            continue  # A derivative that stock lacks or gets wrong: there is nothing to time.
        against, pair = _stock_way(small), (_gain(small), _gain(large))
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


def _stock_way(job: Workload) -> str:
    if contenders_for(job)[1]:  # Stock raises or is wrong.
        return "a Python loop"
    try:
        with dispatcher.fallback_disabled():
            job.vmapped()
    except RuntimeError:
        return "stock's loop"
    return "stock's rule"


def _gain(job: Workload) -> float:
    contenders, fault = contenders_for(job)
    baseline = contenders["loop" if fault else "stock"]
    times = race({"baseline": baseline, "ours": contenders["ours"]}, _SECONDS_PER_TURN)
    return times["baseline"] / times["ours"]
