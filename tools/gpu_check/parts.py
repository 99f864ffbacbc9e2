"""Running one part in processes of its own, until it ends or its time is up."""

import collections
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tools.gpu_check import plugin

ROOT = Path(__file__).parents[2]
_MOST_LISTED = 40


class Report(NamedTuple):
    is_clean: bool
    text: str


def run_tests(arguments: Sequence[str], log: Path, seconds: float) -> Report:
    """A test that ends its process is reported as crashed, and the others still run."""
    journal = log.with_suffix(".jsonl")
    journal.unlink(missing_ok=True)
    command = ["pytest", "-q", "--tb=short", "--disable-warnings", "-p", plugin.__name__]
    command += ["--continue-on-collection-errors", f"--journal={journal}", *arguments]
    deadline, waiting = time.monotonic() + seconds, None
    crashes: set[str] = set()
    while (status := _run_module(command, log, deadline - time.monotonic())) is not None:
        crashes = set(_tests_that(journal, "crashed"))
        before, waiting = waiting, _tests_that(journal, "not reached")
        if not waiting or waiting == before:
            break
    results = plugin.read(journal)
    for test in set(_tests_that(journal, "crashed")) - crashes:
        results[test] = "out of time", ""
    counts = collections.Counter(state for state, _ in results.values())
    faults = [
        f"- {state}: `{test}` {message}".rstrip()
        for test, (state, message) in results.items()
        if state not in ("passed", "skipped", "not reached")
    ]
    summary = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
    is_clean = status == 0 and set(counts) <= {"passed", "skipped"}
    lines = [f"{summary or 'No test ran'}; {_ending(status)}.", "", *faults[:_MOST_LISTED]]
    return Report(is_clean, "\n".join(lines).rstrip())


def run_benchmark(arguments: Sequence[str], log: Path, seconds: float) -> Report:
    status = _run_module(["tools.benchmark", *arguments], log, seconds)
    return Report(status == 0, f"{log.read_text()[-6000:].strip()}\n\nIt had {_ending(status)}.")


def _tests_that(journal: Path, wanted: str) -> list[str]:
    return [test for test, (state, _) in plugin.read(journal).items() if state == wanted]


def _ending(status: int | None) -> str:
    return "no time left" if status is None else f"exit status {status}"


def _run_module(command: Sequence[str], log: Path, seconds: float) -> int | None:
    """The exit status, or None if the time ran out."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with log.open("a") as output:
        try:
            return subprocess.run(
                [sys.executable, "-u", "-m", *command],
                cwd=ROOT,
                env=os.environ | {"PYTHONPATH": path},
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=seconds,
            ).returncode
        except subprocess.TimeoutExpired:
            return None
