"""``python -m tools.model_sweep [PART_OF_A_NAME ...]``. Needs timm and torchvision for theirs."""

import argparse
import collections
import sys

import torch

import batchrules
from tools.model_sweep import hugging_face, trial, vision

MODES = {"eval": False, "train": True}
VERDICTS = ("batched", "looped", "raised", "wrong")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="parts of names, or libraries")
    parser.add_argument("--batch-size", type=int, default=48)
    parser.add_argument("--without-stock", action="store_true")
    options = parser.parse_args()
    sides = {"stock": torch.func.vmap, "batchrules": batchrules.vmap}
    if options.without_stock:
        del sides["stock"]
    columns = [(side, mode) for side in sides for mode in MODES]
    tally = collections.Counter()
    print(row("Model", "Library", *(f"{side}, {mode}" for side, mode in columns)))
    print(row(*["---"] * (2 + len(columns))))
    for case in hugging_face.CASES + vision.CASES:
        if any(part in f"{case.library} {case.kind} {case.name}" for part in options.names):
            found = outcomes(case, sides, options.batch_size)
            tally.update((*column, found[column].verdict) for column in columns)
            print(row(case.name, case.library, *(cell(found[c]) for c in columns)), flush=True)
    print(f"\n{row('', *VERDICTS)}\n{row(*['---'] * (1 + len(VERDICTS)))}")
    for column in columns:
        print(row(", ".join(column), *(tally[(*column, verdict)] for verdict in VERDICTS)))
    return any(tally["batchrules", mode, bad] for mode in MODES for bad in ("raised", "wrong"))


def outcomes(case, sides, count):
    found = {}
    for mode, is_training in MODES.items():
        batchrules.uninstall()
        expected = trial.reference(case, is_training, count)
        for side, vmap in sides.items():
            outcome = found[side, mode] = trial.judge(case, is_training, count, vmap, expected)
            if outcome.detail and side != "stock":
                print(f"{case.name}, {mode}: {outcome.detail}", file=sys.stderr)
    return found


def cell(outcome):
    has_rerun = outcome.verdict == "batched" and outcome.runs > 1
    return f"{outcome.runs} runs" if has_rerun else outcome.verdict


def row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    sys.exit(main())
