"""Judge random programs from fresh seeds: ``python -m tools.fuzz --programs 20000``."""

import argparse
import collections
import faulthandler
import secrets
import sys
import time

import hypothesis
import torch

import batchrules
from tools.fuzz.programs import programs
from tools.fuzz.verdict import Fault, Verdict, judge
from tools.sizes import sizes_ignored

# Hypothesis varies the examples that it has seen, so many short runs cover more than a long one.
_PROGRAMS_PER_SEED = 200


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=2000, help="how many different ones")
    parser.add_argument("--seed", type=int, default=secrets.randbits(31), help="the first seed")
    parser.add_argument("-v", "--verbose", action="store_true", help="show each, to find a crash")
    options = parser.parse_args()
    faulthandler.enable()
    torch.set_num_threads(1)
    batchrules.install()
    counts, seen, start = collections.Counter(), set(), time.process_time()

    @hypothesis.settings(
        max_examples=_PROGRAMS_PER_SEED,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs())
    def run(program):
        if program in seen or len(seen) == options.programs:
            return
        seen.add(program)
        if options.verbose:
            print(program, file=sys.stderr, flush=True)
        # Every other program also reaches the rules that leave small tensors to PyTorch.
        ignores_sizes = len(seen) % 2 == 0
        described = f"    {program!r}" + "  # With sizes ignored." * ignores_sizes
        try:
            with sizes_ignored(ignores_sizes):
                counts[verdict := judge(program)] += 1
            if verdict is Verdict.STOCK_IS_WRONG:
                print(verdict.value, described, sep="\n", flush=True)
        except Fault as fault:
            counts[Fault] += 1
            print(fault, described, sep="\n", flush=True)

    seed = options.seed
    while len(seen) < options.programs:
        hypothesis.seed(seed)(run)()
        seed += 1
    seconds = time.process_time() - start
    print(f"{len(seen)} programs from --seed {options.seed}, in {seconds:.0f} s of CPU time")
    for verdict in Verdict:
        print(f"{counts[verdict]:7}  {verdict.value}")
    print(f"{counts[Fault]:7}  faults")
    return bool(counts[Fault])


if __name__ == "__main__":
    sys.exit(main())
