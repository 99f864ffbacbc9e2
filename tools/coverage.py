"""Count where vmap is wrong, raises or loops on PyTorch's op-info database, stock and with rules.

python -m tools.coverage                  # the counts, side by side
python -m tools.coverage --write          # and docs/supported-ops.md
python -m tools.coverage -v "linalg.*"    # each fault of some ops
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import fnmatch
import multiprocessing
import sys
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

import batchrules
from batchrules.core import older_vmap, registry
from tools.op_info.samples import all_ops, main_dtype
from tools.op_info.transforms import TRANSFORMS
from tools.op_info.trials import Effort, Outcome, outcomes
from tools.op_info.unbatchable import UNBATCHABLE, is_unbatchable

PAGE = Path(__file__).parent.parent / "docs" / "supported-ops.md"
FAULTS = ("wrong", "raised", "looped")
SIDES = ("stock", "batchrules")

# An OpInfo's name and a transform's name.
Pair = tuple[str, str]
Survey = dict[Pair, Outcome]
_TRANSFORMS = {transform.name: transform for transform in TRANSFORMS}
_for_good = contextlib.ExitStack()


def pairs(patterns: Sequence[str]) -> list[Pair]:
    return [
        (name, transform.name)
        for name, op in all_ops().items()
        if not is_unbatchable(name) and any(fnmatch.fnmatch(name, p) for p in patterns)
        for transform in TRANSFORMS
        if transform.applies_to(op)
    ]


def survey(side: str, chosen: Iterable[Pair], effort: Effort) -> Survey:
    """The worst outcome of each pair. A worker process runs them, since stock can crash."""
    found: Survey = {}
    remaining = collections.deque(chosen)
    context = multiprocessing.get_context("spawn")
    while remaining:
        with ProcessPoolExecutor(1, context, _prepare, (side,)) as worker:
            worker.submit(bool).result()  # A worker that cannot start is no crash of an op.
            while remaining:
                pair = remaining.popleft()
                try:
                    found[pair] = worker.submit(_worst, pair, effort).result()
                except BrokenProcessPool:
                    found[pair] = Outcome("raised", "the process crashed")
                    break
    return found


def _prepare(side: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if side != "stock":
        batchrules.install()
    _for_good.enter_context(older_vmap.watched())  # Or its loops would go unseen in stock.


def _worst(pair: Pair, effort: Effort) -> Outcome:
    name, transform = pair
    found = list(outcomes(name, _TRANSFORMS[transform], main_dtype(all_ops()[name]), effort))
    faults = (outcome for fault in FAULTS for outcome in found if outcome.verdict == fault)
    return next(faults, Outcome("right") if found else Outcome("raised", "no sample runs"))


def counts_table(surveys: dict[str, Survey]) -> str:
    def row(title: str, transforms: Sequence[str]) -> list[object]:
        tallies = [
            collections.Counter(o.verdict for (_, t), o in found.items() if t in transforms)
            for found in surveys.values()
        ]
        return [title, tallies[0].total(), *(tally[f] for tally in tallies for f in FAULTS)]

    header = ["transform", "ops", *(f"{side} {fault}" for side in surveys for fault in FAULTS)]
    return _table(header, [*(row(t, [t]) for t in _TRANSFORMS), row("all", list(_TRANSFORMS))])


def page(surveys: dict[str, Survey], effort: Effort) -> str:
    served, replaced = collections.defaultdict(set), collections.defaultdict(set)
    registry.load_families()
    for entry in registry.entries():
        served[entry.family].add(entry.op.overloadpacket.__name__)
        if entry.replaces:
            replaced[entry.family, entry.replaces].add(entry.op.overloadpacket.__name__)
    reasons = [[f"`{f}`", why, _listed(ops)] for (f, why), ops in sorted(replaced.items())]
    families = [[f"`{family}`", _listed(served[family])] for family in sorted(served)]

    limits = collections.defaultdict(list)
    for name, row in UNBATCHABLE.items():
        limits[row.reason].append(f"`{name}`" + (f" over {row.argument}" if row.argument else ""))

    def faults(found: Survey) -> str:
        rows = [
            [fault, _listed(names)]
            for fault in FAULTS
            if (names := {name for (name, _), o in found.items() if o.verdict == fault})
        ]
        return _table(["under some transform", "OpInfos"], rows) if rows else "None."

    return f"""\
# Supported ops

`make coverage` generates this page, here with torch {torch.__version__} on the CPU.

## Counts

Each cell counts the ops of PyTorch's op-info database whose worst outcome under a transform is
that one, on {effort.samples or "all"} samples an op. *Wrong* differs from the loop over slices \
without an error,
*raised* fails although the loop works, and *looped* is right but runs slice by slice.
[testing.md](testing.md) describes the transforms. One fault can count many times: where stock
raises under in-place vmap(jvp), it is mostly for a tangent that the slices share.

{counts_table(surveys)}

## What cannot be batched

These are left out of the counts. Whatever stock PyTorch does for them, it does with the rules too.

{_table(["reason", "OpInfos"], [[reason, ", ".join(names)] for reason, names in limits.items()])}

## Faults with the rules installed

{faults(surveys["batchrules"])}

## Faults of stock PyTorch

{faults(surveys["stock"])}

## Rules by family

`install(exclude=[...])` takes these family and op names. PyTorch's own rules serve all other ops.

{_table(["family", "ops"], families)}

## Rules that replace PyTorch's own

Any other rule yields to PyTorch's, on a release that has one.

{_table(["family", "PyTorch's rule", "ops"], reasons)}
"""


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Markdown, with the short cells padded so that it reads well in a terminal too."""
    lines = [header, ["---"] * len(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(len(cell) for cell in col if len(cell) < 24) for col in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="OpInfo names, with wildcards")
    parser.add_argument("--samples", type=int, default=16, help="per op; 0 for all (default 16)")
    parser.add_argument("--only", choices=SIDES, help="run one side")
    parser.add_argument("--write", action="store_true", help=f"write docs/{PAGE.name}")
    parser.add_argument("-v", "--verbose", action="store_true", help="print each pair's fault")
    options = parser.parse_args(argv)
    if options.write and (options.only or options.patterns != ["*"]):
        parser.error("--write needs both sides and all ops")

    warnings.simplefilter("ignore")
    chosen = pairs(options.patterns)
    if not chosen:
        parser.error(f"no OpInfo matches {' '.join(options.patterns)}")
    effort = Effort(options.samples or None, 2 * options.samples or 32)
    sides = [options.only] if options.only else SIDES
    surveys = {side: survey(side, chosen, effort) for side in sides}

    for side, found in surveys.items() if options.verbose else ():
        for (name, transform), (verdict, detail) in found.items():
            if verdict != "right":
                print(f"{side}: {name}: {transform}: {verdict}: {' '.join(detail.split())}")
    print(counts_table(surveys))
    if options.write:
        PAGE.write_text(page(surveys, effort))
    return int(any(o.verdict != "right" for o in surveys.get("batchrules", {}).values()))


if __name__ == "__main__":
    sys.exit(main())
