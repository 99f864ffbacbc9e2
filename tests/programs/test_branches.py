"""Slices that disagree are regrouped, and each group runs batched."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacfwd, jacrev, jvp
from torch.testing import assert_close

import batchrules
from batchrules import vmap
from tests.helpers import rand
from tests.programs.helpers import Counted, check_runs, mixed, plain_grad


def root_or_square(x):
    return x.sqrt().sum() if x.sum() > 0 else x.square().sum()


def positive(x):
    return (x.sum() > 0).long()


def halve_until_small(x):
    x = x.sign() * (3 + 4 * positive(x))
    while x.abs().max() > 2:
        x = x / 2
    return x


TWO_WAYS = {
    "if": root_or_square,
    "while": halve_until_small,
    "item": lambda x: x * positive(x).item(),
    "int": lambda x: x.roll(int(positive(x))),
    "int_of_a_float": lambda x: x * int(x.sum().tanh() + 1),
    "float": lambda x: x * math.exp(float(positive(x))),
    "list_index": lambda x: [torch.sin, torch.cos][positive(x)](x),
    "range": lambda x: sum((x * i for i in range(positive(x) + 2)), x),
    "slice_bound": lambda x: x[: positive(x) + 1].sum(),
    "size": lambda x: torch.ones(positive(x) + 1).sum() * x,
    "arange": lambda x: torch.arange(positive(x) + 3).sum() * x,
    "topk": lambda x: x.topk(positive(x) + 1).values.mean(),
    "mask": lambda x: x[x > 0].sum(),
    "nonzero": lambda x: x * len(x.relu().nonzero()),
    "unique": lambda x: x.relu().unique().mean(),
    "repeat_interleave": lambda x: x.repeat_interleave((x > 0) + 1).sum(),
    "one_hot": lambda x: x * F.one_hot(positive(x)).size(0),
    "tolist": lambda x: x * sum((x > 0).tolist()),
    "equal": lambda x: x + torch.equal(x, x.abs()),
    "contains": lambda x: x + (1 in (x > 0).long()),
    "max": lambda x: max(x.sum(), x.new_zeros(())),
    "format": lambda x: x * int(f"{positive(x):d}"),
    "cond": lambda x: torch.cond(x.sum() > 0, lambda x: x.sqrt(), lambda x: x.square(), (x,)),
    "dict_orders": lambda x: {"a": x, "b": -x} if x.sum() > 0 else {"b": x, "a": 2 * x},
}


@pytest.mark.parametrize("name", TWO_WAYS)
def test_two_groups_take_three_runs(name):
    reference = (lambda x: x.sqrt() if x.sum() > 0 else x.square()) if name == "cond" else None
    check_runs(TWO_WAYS[name], mixed(), runs=3, reference=reference)


def test_slices_that_agree_take_one_run():
    check_runs(root_or_square, mixed().abs(), runs=1)


def test_while_loop():
    def halve(x):
        return torch.while_loop(lambda x: x.abs().max() > 2, lambda x: (x / 2,), (x,))[0]

    x = mixed().sign() * 2 + 5
    check_runs(halve, x, runs=3, reference=lambda x: x / (4 if x[0] > 4 else 2))


@pytest.mark.parametrize("chunk_size", [None, 12, 7, 100])
def test_pytrees_dims_and_chunks(chunk_size):
    def fn(tree, scale):
        x = tree["x"]
        return {"y": (x if x.sum() > 0 else x.cos()) * scale, "z": [tree["rest"][0] + x.sum()]}

    tree = {"x": mixed().T, "rest": [rand(24, 2)]}
    options = {"in_dims": ({"x": 1, "rest": 0}, None), "out_dims": {"y": -1, "z": 0}}
    check_runs(fn, tree, rand(3), runs=12, chunk_size=chunk_size, **options)


def test_keywords_are_shared_and_an_output_may_be():
    def fn(x, *, scale):
        return root_or_square(x) * scale, scale

    x = mixed()
    y, scale = vmap(fn, out_dims=(0, None))(x, scale=torch.tensor(2.0))
    assert_close(y, 2 * batchrules.loop(root_or_square)(x))
    assert scale == 2


def test_no_nan_comes_from_the_branch_not_taken():
    x = mixed().requires_grad_()
    expected = batchrules.loop(plain_grad(root_or_square))(x.detach())
    assert expected.isfinite().all()
    assert_close(vmap(grad(root_or_square))(x), expected)
    assert_close(grad(lambda x: vmap(root_or_square)(x).sum())(x), expected)
    assert_close(torch.autograd.grad(vmap(root_or_square)(x).sum(), x)[0], expected)
    assert_close(jvp(vmap(root_or_square), (x,), (torch.ones_like(x),))[1], expected.sum(1))


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_jacobians_inside_and_outside(jacobian):
    x = mixed(6)
    rows = batchrules.loop(plain_grad(root_or_square))(x)
    assert_close(vmap(jacobian(root_or_square))(x), rows)
    assert_close(jacobian(vmap(root_or_square))(x).diagonal().T, rows)


def test_hessians():
    x = mixed()
    second = torch.where(x > 0, -0.25 * x.abs() ** -1.5, 2.0)
    assert_close(vmap(hessian(root_or_square))(x), second.diag_embed())


def test_a_shared_weight_gets_each_slices_gradient():
    def loss(weight, x):
        return root_or_square(x * weight)

    weight = rand(3).abs()
    check_runs(grad(loss), weight, mixed(), in_dims=(None, 0), runs=3, reference=plain_grad(loss))


def test_packed_sequences_are_grouped_by_length():
    def loss(x, length):
        packed = torch.nn.utils.rnn.pack_padded_sequence(
            x[:, None, None], length[None], False, False
        )
        return lstm(packed)[1][0].sum()

    lstm, lengths = torch.nn.LSTM(1, 2).double(), torch.arange(24) % 3 + 1
    check_runs(grad(loss), mixed(), lengths, runs=4, reference=plain_grad(loss))


def test_nested_vmaps():
    x = mixed(16)[None] * torch.tensor([1.0, -1]).repeat(8)[:, None, None]
    counted = Counted(root_or_square)
    assert_close(vmap(vmap(counted))(x), batchrules.loop(batchrules.loop(root_or_square))(x))
    assert counted.calls <= 8


def test_a_stock_vmap_inside():
    def fn(x):
        return torch.func.vmap(lambda entry: entry.sqrt() if x.sum() > 0 else entry)(x)

    check_runs(fn, mixed(), runs=3)


def test_a_stock_vmap_outside():
    x = mixed(8) * (torch.rand(3, 1, 1) + 1)
    expected = batchrules.loop(batchrules.loop(root_or_square))(x)
    assert_close(torch.func.vmap(vmap(root_or_square))(x), expected)
    x[1] *= -1
    with pytest.warns(batchrules.LoopWarning, match="outer vmap"):
        found = torch.func.vmap(vmap(root_or_square))(x)
    assert_close(found, batchrules.loop(batchrules.loop(root_or_square))(x))


def test_an_error_belongs_to_the_slices_that_meet_it():
    def factor(x):
        try:
            return torch.linalg.cholesky(x.diag())
        except torch.linalg.LinAlgError:
            return torch.eye(3, dtype=x.dtype)

    def look_up(x):
        try:
            return x[positive(x)[None] * 5]
        except IndexError:
            return x[:1] * 2

    def refuse(x):
        try:
            if x.sum() < 0:
                raise ValueError
            return x
        except ValueError:
            return -x

    for fn in (factor, look_up, refuse):
        check_runs(fn, mixed(), runs=4)


def test_an_error_that_is_not_caught_is_the_loops():
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        vmap(lambda x: torch.linalg.cholesky(x.diag()))(mixed())


def test_a_bare_except_does_not_hide_a_split():
    def fn(x):
        try:
            return root_or_square(x)
        except:  # noqa: E722
            return x.sum() * 0

    check_runs(fn, mixed(), runs=3)


def test_unequal_results_name_two_slices():
    x = torch.ones(20, 3)
    x[7:12, 0] = -1
    with pytest.raises(RuntimeError, match=r"\(3,\) for slice 0, but \(2,\) for slice 7"):
        vmap(lambda x: x[x > 0])(x)
    with pytest.raises(RuntimeError, match=r"structures.*slice 0.*slice 7"):
        vmap(lambda x: (x, x) if x[0] > 0 else (x,))(x)


def test_an_empty_batch():
    assert vmap(root_or_square)(rand(0, 3)).shape == (0,)
    assert vmap(grad(root_or_square))(rand(0, 3)).shape == (0, 3)


def test_slices_that_all_go_their_own_way_cost_one_run_more_than_the_loop():
    check_runs(lambda x: x * x.sum().item(), mixed(), runs=25)


def test_slices_that_stop_one_after_another_are_soon_looped_over():
    def count_down(x, left):
        while left > 0:
            x, left = x.sin(), left - 1
        return x

    check_runs(count_down, mixed(), torch.randperm(24), runs=24 + 8)
    check_runs(count_down, mixed(48), torch.arange(48) % 4, runs=7)
