"""Each kind of harm, looked for in the example of every rule and rewrite."""

import pytest

from tools.probes import PROBES, harm_in
from tools.rule_examples import all_examples

# The kernel takes one label a row, so slices that share their scores each get a copy of them.
COPIES_ITS_SHARED_OPERAND = "multi_margin_loss:weighted"


@pytest.mark.parametrize("kind", PROBES)
@pytest.mark.parametrize("example", all_examples(), ids=str)
def test_the_rules_do_no_harm(example, kind):
    found = harm_in(example, kind)
    if (kind, str(example)) == ("memory", COPIES_ITS_SHARED_OPERAND):
        assert list(found) == [0]
    else:
        assert not found
