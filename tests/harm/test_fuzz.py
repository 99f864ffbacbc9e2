"""About a minute of random programs, the same on every run."""

from pathlib import Path

import hypothesis
import pytest

from tools.fuzz import transforms
from tools.fuzz.programs import Link, Program, programs
from tools.fuzz.verdict import Verdict, judge
from tools.sizes import sizes_ignored

FOUND = Path(__file__).with_name("found_programs.txt").read_text().splitlines()


@pytest.mark.parametrize("seed", range(10))
def test_random_programs_come_to_no_harm(seed):
    verdicts = []

    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=250)
    @hypothesis.given(programs())
    def run(program):
        verdicts.append(judge(program))

    with sizes_ignored(seed % 2 == 0):
        run()
    assert verdicts.count(Verdict.RIGHT) > 0.7 * len(verdicts)


@pytest.mark.parametrize("line", FOUND, ids=range(1, len(FOUND) + 1))
def test_a_program_that_the_fuzzer_once_reported(line):
    program = eval(line, vars(transforms) | {"Link": Link, "Program": Program})
    for are_ignored in (True, False):
        with sizes_ignored(are_ignored):
            judge(program)
