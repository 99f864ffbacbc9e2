"""About a minute of random programs, the same on every run."""

import hypothesis
import pytest

from tools.fuzz.programs import programs
from tools.fuzz.verdict import Verdict, judge


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_come_to_no_harm(seed):
    verdicts = []

    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=250)
    @hypothesis.given(programs())
    def run(program):
        verdicts.append(judge(program))

    run()
    assert verdicts.count(Verdict.RIGHT) > 0.7 * len(verdicts)
