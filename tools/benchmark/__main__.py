"""Time batchrules against stock vmap and the loop, in turns, after comparing their results."""

import argparse
import time

import torch

from tools.benchmark import (
    callers,
    derivatives,
    factored,
    jobs,
    kernels,
    peers,
    picks,
    plumbing,
    programs,
    rules,
    sizes,
    sweeps,
    threads,
)
from tools.benchmark.measure import settings
from tools.benchmark.table import markdown

TABLES = {
    "workloads": jobs.speed,
    "small": jobs.small,
    "unsplit": programs.unsplit,
    "splits": programs.splits,
    "callers": callers.callers,
    "peers": peers.peers,
    "jax": peers.jax,
    "factored": factored.speed,
    "every-entry": factored.every_entry,
    "ghost": factored.ghost,
    "scaling": jobs.scaling,
    "rules": rules.rules,
    "rule-scaling": rules.rule_scaling,
    "kernels": kernels.kernels,
    "second-thread": threads.second_thread,
    "derivatives": derivatives.forward_mode,
    "plumbing": plumbing.plumbing,
    "start-up": plumbing.start_up,
    "sizes": sizes.sizes,
    "convolution": sweeps.convolution,
    "sampling": sweeps.sampling,
    "picks": picks.picks,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for the rows to run")
    tables = parser.add_argument_group("tables (default: --workloads)")
    for name, table in TABLES.items():
        tables.add_argument(
            f"--{name}", dest="tables", action="append_const", const=name, help=table.__doc__
        )
    parser.add_argument("--threads", type=int, help="default: one run on 1 thread, one on all")
    parser.add_argument("--rounds", type=int, default=settings.rounds, help="turns per contender")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; 1 thread")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(argv)

    settings.rounds = options.rounds
    if options.cpu_time:
        settings.clock, options.threads = time.process_time, 1
    if options.device != "cpu":
        torch.set_default_device(options.device)
    for count in [options.threads] if options.threads else sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(count)
        for name in options.tables or ["workloads"]:
            rows = list(TABLES[name](options.pattern))
            print(f"{name}: torch {torch.__version__}, {options.device}, {count} thread(s)\n")
            print(markdown(rows) if rows else f"No row matches {options.pattern!r}.", end="\n\n")


if __name__ == "__main__":
    main()
