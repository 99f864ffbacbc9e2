"""Writes end as the loop leaves them, and each happens once."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacfwd
from torch.testing import assert_close

import batchrules
from batchrules import vmap
from tests.helpers import rand
from tests.programs.helpers import Counted, check_runs, mixed, plain_grad

DOUBLE = {"dtype": torch.float64}


def fill_a_row(x):
    out = torch.zeros(2, 3, **DOUBLE)
    out[1] = x * 2
    return out


def fill_in_a_loop(x):
    out = torch.empty(3, **DOUBLE)
    for i in range(3):
        out[i] = x[: i + 1].prod()
    return out


def fill_through_a_view(x):
    out = torch.eye(3, **DOUBLE)
    column = out[:, 1]
    column += x
    return out


def accumulate(x):
    total = torch.tensor(0.0, **DOUBLE)
    for entry in x:
        total += entry.sin()
    return total


def fill_a_computed_tensor(x):
    out = torch.arange(3.0, **DOUBLE).exp() + 1
    return out.mul_(x)


def scatter(x):
    return torch.zeros(4, **DOUBLE).index_add_(0, x.argsort(), x)


def fill_at_own_place(x):
    out = torch.zeros(3, **DOUBLE)
    out[x.argmax()] = 1
    return out * x


def fill_under_own_mask(x):
    out = torch.ones(3, **DOUBLE)
    out[x > x.mean()] = 0
    return out * x


def fill_a_numpy_tensor(x):
    out = torch.tensor(np.ones(3))
    out[1:] = x[:2]
    return out


FRESH = [
    *(fill_a_row, fill_in_a_loop, fill_through_a_view, accumulate, fill_a_computed_tensor),
    *(scatter, fill_at_own_place, fill_under_own_mask, fill_a_numpy_tensor),
]


@pytest.mark.parametrize("fn", FRESH)
def test_a_fresh_tensor_takes_each_slices_data(fn):
    def loss(x):
        return fn(x).sin().sum()

    check_runs(fn, mixed(), runs=2)
    check_runs(grad(loss), mixed(), runs=2, reference=plain_grad(loss))
    check_runs(jacfwd(loss), mixed(), runs=2, reference=plain_grad(loss))
    check_runs(vmap(fn), mixed().view(4, 6, 3), runs=3, reference=batchrules.loop(fn))
    x = mixed().requires_grad_()
    assert_close(plain_grad(lambda x: vmap(loss)(x).sum())(x), batchrules.loop(plain_grad(loss))(x))


def test_a_later_call_knows_what_to_batch():
    counted = Counted(fill_a_row)
    mapped = vmap(counted)
    mapped(mixed())
    mapped(mixed())
    assert counted.calls == 3


def test_a_tensor_of_entries():
    check_runs(lambda x: torch.tensor([[x[0], 1], [x[1] * 2, x[2]]]), mixed(), runs=1)
    check_runs(lambda x: x.new_tensor([x[0], x[1]]), mixed(), runs=1)
    check_runs(lambda x: torch.as_tensor([x.argmax(), 3]), mixed(), runs=1)


def test_a_tensor_full_of_an_entry():
    check_runs(lambda x: torch.full((2,), x[0]), mixed(), runs=1)
    check_runs(lambda x: torch.full_like(x, fill_value=x.argmax()), mixed(), runs=1)
    check_runs(lambda x: x.new_full((2, 2), x[0] > 0, dtype=torch.int32), mixed(), runs=1)


def test_a_tensor_that_no_mode_sees_made():
    check_runs(lambda x: torch.DoubleTensor(3).zero_().add_(x), mixed(), runs=2)
    check_runs(lambda x: torch.from_numpy(np.ones(3)).mul_(x), mixed(), runs=2)


def test_a_deep_copy_is_a_tensor_of_its_own():
    check_runs(lambda x: copy.deepcopy({"x": x})["x"].add_(1) * x, mixed(), runs=1)


def test_autograd_does_not_notice_a_write_through_data():
    def loss(x):
        y = x.exp()
        y.data.clamp_(max=1)
        return y.sum()

    check_runs(grad(loss), mixed(), runs=1, reference=plain_grad(loss))


def test_out_arguments():
    def fn(x):
        out = torch.empty(3, **DOUBLE)
        torch.add(x, 1, out=out)
        return out

    check_runs(fn, mixed(), runs=2)


WRITES = {
    "method": lambda x: x.add_(1),
    "operator": lambda x: x.__imul__(2),
    "setitem": lambda x: x.__setitem__(0, x[0] * 3),
    "view": lambda x: x[1:].sub_(1),
    "inplace": lambda x: F.leaky_relu(x, 0.5, inplace=True),
    "out": lambda x: torch.mul(x, 2, out=x),
    "data": lambda x: x.data.add_(1),
    "data_operator": lambda x: setattr(x, "data", x.data.mul_(2)),
    "foreach": lambda x: torch._foreach_add_([x], 1),
    "aten": lambda x: torch.ops.aten.add_.Scalar(x, 1),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_an_argument_before_a_split_happens_once(write):
    def fn(x, key):
        write(x)
        return x.sin() if key.sum() > 0 else x.cos()

    check_runs(fn, mixed(), mixed(), runs=4)
    check_runs(fn, mixed().T, mixed(), in_dims=(1, 0), runs=4)


def test_only_some_slices_write():
    check_runs(lambda x: x.zero_() if x.sum() > 0 else x + 1, mixed(), runs=5)


def test_a_write_is_differentiated():
    def fn(x):
        x.mul_(x.sin().detach() + 1)
        return x.sum() if x.sum() > 1 else 3 * x[0]

    def loss(vmap):
        def of(x):
            y = x * 1
            return vmap(fn)(y).sum() + y.sin().sum()

        return plain_grad(of)

    x = mixed()
    assert_close(loss(vmap)(x), loss(batchrules.loop)(x))


def test_a_counter_counts_slices_and_not_runs():
    count = torch.zeros((), dtype=torch.int64)

    def fn(x):
        count.add_(1)
        return x if x.sum() > 0 else -x

    counted = Counted(fn)
    assert_close(vmap(counted)(x := mixed()), x.abs())
    assert count == 24
    assert counted.calls <= 4


def with_state(make, step):
    """The results and the final state, by ``batchrules.vmap`` and by the loop."""
    x = mixed()
    found = []
    for mapping in (vmap, batchrules.loop):
        state = make()
        found.append((mapping(lambda x, state=state: step(state, x))(x), state))
    assert_close(*found)


@pytest.mark.filterwarnings("ignore::batchrules.LoopWarning")
@pytest.mark.parametrize(
    "step",
    [
        lambda state, x: state.add_(x) * 1,
        lambda state, x: state.mul_(0.9).add_(x, alpha=0.1) * x,
        lambda state, x: state.copy_(x) + 1,
        lambda state, x: state[1:].add_(1).sum() * x,
        lambda state, x: state.add_(1) * 1 if x.sum() > 0 else x,
        lambda state, x: x * 2 if state.add_(x).sum() > 10 else x,
        lambda state, x: state.index_add_(0, x.argsort(), x).sum(),
        lambda state, x: state.lerp_(x, 0.25) + x,
        lambda state, x: torch.maximum(state, x, out=state) - x,
    ],
)
def test_shared_state_ends_as_the_loop_leaves_it(step):
    with_state(lambda: torch.ones(3, **DOUBLE), step)


def test_a_write_that_a_closure_sees_loops():
    def run(mapping):
        x = torch.arange(12.0).view(4, 3)
        return mapping(lambda row: row.add_(1) + x.sum())(x), x

    with pytest.warns(batchrules.LoopWarning, match="also reached in another way"):
        assert_close(run(vmap), run(batchrules.loop))


def test_a_write_that_another_argument_sees_loops():
    def fn(a, b):
        a.add_(1)
        return b * 2 if b.sum() > 9 else b * 3

    x = torch.arange(12.0).view(4, 3)
    expected = (x + 1) * torch.tensor([[3], [2], [2], [2]])
    with pytest.warns(batchrules.LoopWarning, match="shares memory"):
        assert_close(vmap(fn)(x, x), expected)


def test_columns_of_one_table_do_not_alias():
    table = rand(24, 2)
    expected = table + torch.tensor([1, 0])
    vmap(lambda a, b: a.add_(1) * b)(table[:, 0], table[:, 1])
    assert_close(table, expected)


def test_a_row_picked_by_a_batched_index_is_a_view():
    def through_the_row(x):
        y = torch.stack([x, x * 2])
        row = y[(x[0] > x[1]).long()]
        row.add_(1)
        return y

    def through_the_base(x):
        y = torch.stack([x, x * 2])
        row = y[(x[0] > x[1]).long()]
        y.mul_(3)
        return row

    check_runs(through_the_row, mixed(), runs=1)
    check_runs(through_the_base, mixed(), runs=1)


def test_a_batched_index_under_grad():
    def loss(x, label):
        return x.log_softmax(0)[label]

    labels = torch.randint(3, (24,))
    check_runs(grad(loss), mixed(), labels, runs=1, reference=plain_grad(loss))


def test_an_error_leaves_the_writes_that_the_loop_had_made():
    def fn(x):
        x.add_(1)
        if x[0] > 3:
            raise ValueError("too large")
        return x

    x = torch.arange(6.0)[:, None]
    with pytest.raises(ValueError, match="too large"):
        vmap(fn)(x)
    assert x.flatten().tolist() == [1, 2, 3, 4, 4, 5]
