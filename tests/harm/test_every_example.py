"""Each kind of harm, looked for in the example of every rule and rewrite."""

import os

import pytest

from tools.probes import PROBES, harm_in
from tools.rule_examples import all_examples

# Without BATCHRULES_ALL_SAMPLES, each of these sees another sixth of the examples.
SLOW = ("formulas", "later_writes", "layouts", "memory", "other_tensors", "tracers")
# The kernel takes one label a row, so slices that share their scores each get a copy of them.
COPIES_ITS_SHARED_OPERAND = "multi_margin_loss:weighted"


def is_due(kind, number):
    is_all = os.environ.get("BATCHRULES_ALL_SAMPLES")
    return is_all or kind not in SLOW or SLOW[number % len(SLOW)] == kind


@pytest.mark.parametrize(("number", "example"), list(enumerate(all_examples())), ids=str)
def test_the_rules_do_no_harm(number, example):
    found = {kind: harm_in(example, kind) for kind in PROBES if is_due(kind, number)}
    if str(example) == COPIES_ITS_SHARED_OPERAND:
        assert list(harm_in(example, "memory")) == [0]
        found.pop("memory", None)
    assert not {kind: problems for kind, problems in found.items() if problems}
