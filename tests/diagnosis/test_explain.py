import copy
import inspect
import pickle
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, hessian, jacrev, vmap
from torch.testing import assert_close

import batchrules
from batchrules import Batched, explain, rewrite, rule
from batchrules.authoring import TORCH_RELEASE
from tests.helpers import coords, rand, registered
from tests.user_ops import dispatcher_state, name_of, new_op, project_rule

pytestmark = [pytest.mark.stock, pytest.mark.filterwarnings("ignore:There is a performance drop")]

BATCH = 5


@pytest.fixture
def op():
    return new_op()


def run(op, in_dims=(0, None)):
    matrix = rand(8, 6) if in_dims[1] is None else rand(BATCH, 8, 6)
    return vmap(op, in_dims)(rand(BATCH, 2, 8), matrix)


def summary(report):
    return sorted((row.op, row.kind, row.calls) for row in report)


def this_line():
    return inspect.currentframe().f_back.f_lineno


def test_a_fallback_comes_with_its_cost_its_line_and_advice(op):
    rows, matrix = rand(BATCH, 2, 8), rand(8, 6)
    with explain() as report:
        for _ in range(3):
            _, line = vmap(lambda rows: op(rows, matrix).sin())(rows), this_line()
        op(rows[0], matrix)
        vmap(lambda x: x + op(rows[0], matrix).sum())(rows)
    (row,) = report.rows
    assert (row.op, row.kind, row.calls, row.backward) == (name_of(op), "fallback", 3, False)
    assert (row.filename, row.lineno) == (__file__, line)
    assert row.source.startswith("_, line = vmap(")
    assert row.bytes == 3 * 2 * (BATCH * 2 * 6 * 8)  # The slices' results, then their stack.
    assert row.seconds > 0
    assert "@batchrules.rule" in row.advice


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f, x: vmap(grad(lambda x: f(x).sum()))(x),
        lambda f, x: jacrev(f)(x[0]),
        lambda f, x: vmap(lambda v, y=f(x.requires_grad_()): torch.autograd.grad(y, x, v, True))(  # noqa: B008
            rand(2, BATCH, 3)
        ),
    ],
)
def test_a_backward_op_gets_the_line_of_its_forward(differentiate):
    def f(x):
        x = x.cos()
        x = F.soft_margin_loss(x, torch.ones_like(x), reduction="none")
        return x.sin()

    with explain() as report:
        differentiate(f, rand(BATCH, 3))
    (row,) = (row for row in report if row.backward)
    assert (row.op, row.kind) == ("aten::soft_margin_loss_backward", "fallback")
    assert row.source.startswith("x = F.soft_margin_loss(")
    assert "batchrules.install()" in row.advice


def test_an_op_defined_inside_the_block_is_seen_at_its_first_call():
    rows, matrix = rand(BATCH, 2, 8), rand(8, 6)
    with explain() as report:
        op = new_op()
        vmap(op, (0, None))(rows, matrix)
    assert summary(report) == [(name_of(op), "fallback", 1)]


def test_a_fallback_that_raises_is_listed_and_keeps_its_error():
    with explain() as report, pytest.raises(IndexError):
        vmap(torch.take, (0, None))(rand(2, 3), torch.tensor([7]))
    assert summary(report) == [("aten::take", "fallback", 1)]


def looping(rows, matrix, scale):
    return Batched(torch.stack([x @ matrix.value for x in rows.move()]))


def looping_over_a_copy(rows, matrix, scale):
    return Batched(torch.stack([x @ matrix.value for x in rows.move() * scale]))


def copying(rows, matrix, scale):
    return Batched(rows.move() @ matrix.merge(0).unflatten(0, (BATCH, -1)))


def broadcasting(rows, matrix, scale):
    return Batched(rows.move().bmm(matrix.expand()))


def stepping(rows, matrix, scale):
    """As many steps as a loop over the batch would make, and more, but each for all slices."""
    x = rows.move()
    return Batched(sum(x[..., i, None] * matrix.value[i] for i in range(x.size(-1))))


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (looping, "loop"),
        (looping_over_a_copy, "loop"),
        (copying, "copy"),
        (broadcasting, "served"),
        (stepping, "served"),
        (lambda rows, matrix, scale: NotImplemented, "fallback"),
    ],
)
def test_a_rule_is_judged_by_the_kernels_that_it_calls(op, function, kind):
    with batchrules.installed(), registered(rule(op), function), explain() as report:
        run(op)
        vmap(vmap(op, (0, None)), (0, None))(rand(3, BATCH, 2, 8), rand(8, 6))
    rows = [row for row in report if row.op == name_of(op)]
    assert [(row.kind, row.calls) for row in rows] == [(kind, 1)] * 2
    assert all(function.__name__ in row.advice for row in rows)


def test_a_register_vmap_rule_is_judged_too(op):
    def loop_rule(info, in_dims, rows, matrix, scale=1.0):
        return torch.stack([op(x, matrix) for x in rows]), 0

    op.register_vmap(loop_rule)
    with explain() as report:
        run(op)
    assert summary(report) == [(name_of(op), "loop", 1)]


@pytest.mark.skipif(TORCH_RELEASE < (2, 12), reason="PyTorch's rule raises instead")
def test_pytorchs_silent_copy_is_found_and_gone_once_installed():
    image, grids = rand(2, 3, 16, 16), coords(BATCH, 2, 1, 4, 2)
    normals = vmap(grad(lambda grid: F.grid_sample(image, grid, align_corners=True).sum()))
    with explain() as stock:
        normals(grids)
    with batchrules.installed(), explain() as ours:
        normals(grids)
    (row,) = stock.rows
    assert (row.op, row.kind) == ("aten::grid_sampler_2d_backward", "copy")
    assert row.bytes > BATCH * image.nbytes > sum(row.bytes for row in ours)
    assert row.advice == "Call batchrules.install(), which has a rule for it."
    assert {row.kind for row in ours} == {"served"}


def test_a_copy_that_becomes_the_result_is_no_fault():
    table, index = rand(50, 4), torch.tensor([1])
    with explain() as report:
        vmap(lambda v: table.index_put((index,), v))(rand(BATCH, 1, 4))
    assert report.rows == []


def test_a_rewrite_is_listed_apart_from_the_fallback_inside_it(op):
    def through_take(rows, matrix, scale):
        return (rows @ matrix).take(torch.tensor([0]))

    with batchrules.installed(exclude=["take"]), registered(rewrite(op), through_take):  # noqa: SIM117
        with explain() as report:
            run(op)
    assert summary(report) == [("aten::take", "fallback", 1), (name_of(op), "served", 1)]


def test_an_excluded_rule_is_named_as_the_cure():
    with batchrules.installed(exclude=["cumsum_"]), explain() as report:
        vmap(lambda x: x.cumsum_(0))(rand(BATCH, 2))
    assert "exclude" in report.rows[0].advice


def test_blocks_nest_and_follow_install_and_uninstall(op):
    name = name_of(op)
    with registered(rule(op), project_rule), explain() as outer:
        run(op)
        batchrules.install()
        with explain() as inner:
            run(op)
            run(op)
        batchrules.uninstall()
        run(op)
    run(op)
    assert summary(inner) == [(name, "served", 2)]
    assert summary(outer) == [(name, "fallback", 2), (name, "served", 2)]


def test_the_dispatcher_is_left_as_it_was_even_by_an_error(op):
    def state():
        local = torch._C._dispatch_tls_local_include_set(), torch._C._len_torch_dispatch_stack()
        return (
            dispatcher_state(),
            str(local),
            sys.getprofile(),
            torch._C._dispatch_dump_table("aten::take"),
        )

    with batchrules.installed():
        run(op)
    before = state()
    with pytest.raises(KeyError), explain(), batchrules.strict(), batchrules.installed():
        raise KeyError
    assert state() == before
    run(op)


def test_each_thread_reports_its_own_calls(op):
    other_op, reports = new_op(), []

    def work():
        run(other_op)
        with explain() as report:
            run(other_op)
        reports.append(report)

    with explain() as report:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        run(op)
    assert summary(report) == [(name_of(op), "fallback", 1)]
    assert summary(reports[0]) == [(name_of(other_op), "fallback", 1)]


def test_watching_changes_no_result():
    def job():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.LayerNorm(4), nn.Softplus())
        model = pickle.loads(pickle.dumps(copy.deepcopy(model)))
        x, counts = torch.randn(3, 4), torch.arange(6, dtype=torch.int8).view(3, 2)

        def loss(parameters, x):
            return F.mse_loss(2 - functional_call(model, parameters, x) * 0.5, x)

        parameters = dict(model.named_parameters())
        with torch.autocast("cpu"):
            mixed = vmap(model, randomness="same")(x)
        with torch.inference_mode():
            numbers = vmap(lambda n, x: (n // 2, n % 2.5, x.half().xlogy(3), x[0] ** 2))(counts, x)
        return (
            vmap(grad(loss), (None, 0), randomness="different")(parameters, x),
            vmap(hessian(lambda x: (x.cumprod(0) / 3).sum()))(x),
            vmap(batchrules.sequential(lambda x: x[x > 0].sum()))(x),
            (mixed, numbers),
        )

    with batchrules.installed():
        expected = job()
        with explain():
            assert_close(job(), expected)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_function_runs_eagerly_in_the_block_and_compiled_after(op, fullgraph):
    graphs = []
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    compiled = torch.compile(
        lambda x, m: vmap(op, (0, None))(x, m), backend=backend, fullgraph=fullgraph
    )
    args = rand(BATCH, 2, 8), rand(8, 6)
    with explain() as report:
        compiled(*args)
    assert summary(report) == [(name_of(op), "fallback", 1)]
    compiled(*args)
    assert len(graphs) == 1
