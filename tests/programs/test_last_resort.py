"""The plain loop, its warning, and what ``explain`` and ``strict`` say of runs."""

import numpy as np
import pytest
import torch
from torch.func import grad
from torch.testing import assert_close

import batchrules
from batchrules import LoopWarning, vmap
from tests.programs.helpers import check_runs, mixed, plain_grad


def through_numpy(x):
    return x * torch.from_numpy(np.sort(x.detach().numpy()))


def branch(x):
    return x.sqrt() if x.sum() > 0 else x


def test_one_warning_names_the_line_the_cause_and_the_way_out():
    with pytest.warns(LoopWarning) as caught:
        check_runs(through_numpy, mixed(), runs=27, chunk_size=8)
    (warning,) = caught
    assert (warning.filename, warning.lineno) == (
        __file__,
        through_numpy.__code__.co_firstlineno + 1,
    )
    assert all(part in str(warning.message) for part in ("np.sort", "numpy", "sequential"))


def test_the_loop_runs_under_grad():
    def loss(x):
        return through_numpy(x).sum()

    with pytest.warns(LoopWarning):
        check_runs(grad(loss), mixed(), runs=25, reference=plain_grad(loss))


def test_the_way_out_works():
    check_runs(lambda x: batchrules.sequential(through_numpy)(x.sin()).cos(), mixed(), runs=1)


def test_a_sequential_part_writes_once():
    def fn(x, count=None):
        y = batchrules.sequential(lambda x: x * count.add_(1))(x)
        return branch(y)

    x, counts = mixed(), [torch.zeros((), dtype=torch.int64) for _ in range(2)]
    with pytest.warns(LoopWarning):
        assert_close(vmap(fn)(x, count=counts[0]), batchrules.loop(fn)(x, count=counts[1]))
    assert counts[0] == 24


def test_strict_raises_instead():
    with batchrules.strict():
        check_runs(branch, mixed(), runs=3)
        check_runs(lambda x: x * x.sum().item(), mixed(), runs=25)
        with pytest.raises(RuntimeError, match=r"plain loop.*np\.sort"):
            vmap(through_numpy)(mixed())


def test_explain_shows_a_split_with_its_line_and_sizes():
    with batchrules.explain() as report:
        vmap(branch)(mixed())
    (row,) = [row for row in report if row.kind != "served"]
    assert (row.kind, row.group_sizes, row.calls) == ("split", (16, 8), 1)
    assert row.source.startswith("return x.sqrt() if")
    assert row.seconds > 0
    assert "groups of 16, 8" in str(report)


def test_explain_shows_reruns_and_the_loop():
    def fill(x):
        return torch.zeros(3).add_(x)

    with batchrules.explain() as report, pytest.warns(LoopWarning):
        vmap(lambda x: through_numpy(fill(x)))(mixed())
    kinds = {(row.kind, row.source) for row in report}
    assert ("rerun", "return torch.zeros(3).add_(x)") in kinds
    assert any(kind == "plain_loop" and "np.sort" in source for kind, source in kinds)


def test_explain_names_the_op_that_raised():
    with batchrules.explain() as report, pytest.raises(RuntimeError):
        torch.func.vmap(branch)(mixed())
    (row,) = report
    assert (row.op, row.kind) == ("aten::is_nonzero", "raised")
    assert "batchrules.vmap" in row.advice


def test_check_takes_this_vmap():
    batchrules.check(branch, mixed(), vmap=vmap)
    with pytest.raises(AssertionError, match="disagree"):
        batchrules.check(branch, mixed())
