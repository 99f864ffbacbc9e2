"""Faults that show only where one op meets another, or one transform another."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import jacobian as plain_jacobian
from torch.autograd.functional import jvp as plain_jvp
from torch.func import functionalize, grad, jacfwd, jvp, vjp, vmap
from torch.testing import assert_close

from batchrules import loop
from tests.harm.helpers import plain_grad
from tests.helpers import rand

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


def test_a_clamped_position_has_no_gradient_beside_a_nan():
    def slopes(image):
        options = {"padding_mode": "border", "align_corners": True}
        return grad(lambda grid: F.grid_sample(image, grid, **options).sum())(grid)

    image = torch.tensor([[[[1.0, 3.0], [2.0, torch.nan]]]])
    grid = torch.tensor([[[[0.0, -2.0]]]])
    assert vjp(slopes, image)[0][..., 1].item() == 0


def test_the_tangent_of_lu_is_not_autocast():
    def lower(a):
        with torch.autocast(a.device.type):
            return torch.linalg.lu(a).L

    a, tangent = torch.randn(3, 3) + 4 * torch.eye(3), torch.randn(3, 3)
    expected = plain_jvp(lambda a: torch.linalg.lu(a).L, a, tangent)
    assert_close(jvp(lower, (a,), (tangent,)), expected)


def test_grid_sample_takes_a_tangent_of_another_dtype():
    def sample(image):
        return F.grid_sample(image, grid, align_corners=False)

    image, grid, tangent = rand(1, 2, 3, 3), rand(1, 2, 2, 2).tanh(), torch.randn(1, 2, 3, 3)
    assert_close(jvp(sample, (image,), (tangent,))[1], sample(tangent.double()))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_tangent_of_narrow_at_a_batched_start_under_functionalize(dim):
    def window(x, start):
        return x.sin().narrow(0, start, 2)

    def push(x, start):
        return jvp(lambda x: window(x, start), (x,), (torch.ones(x.shape, dtype=x.dtype),))[1]

    xs, starts = rand(4, 4, 4), torch.tensor([0, 2, 1, 0])
    expected = loop(lambda x, start: x.cos().narrow(0, start, 2), (dim, 0))(xs, starts)
    assert_close(vmap(functionalize(push), (dim, 0))(xs, starts), expected)


def test_jacfwd_of_a_batched_write_under_functionalize():
    def f(x, index):
        return (x + index.new_zeros(1)).put_(index, x[:2].sin())

    x, indices = rand(4), torch.tensor([[0, 1], [3, 2]])
    expected = torch.stack([plain_jacobian(lambda x, i=i: f(x, i), x) for i in indices])
    assert_close(vmap(functionalize(jacfwd(f)), (None, 0))(x, indices), expected)


def test_tangent_of_a_mapped_quantile_under_functionalize():
    def f(x):
        return x.quantile(0.3, -1)

    x, tangent = rand(2, 3, 4), rand(2, 3, 4)
    got = functionalize(lambda x, t: jvp(vmap(f), (x,), (t,)))(x, tangent)
    assert_close(got, plain_jvp(f, x, tangent))


def test_a_write_under_functionalize_keeps_the_layout_of_its_target():
    def f(x, index):
        return (x.T * 1).index_add_(0, index, x.T[:2]).sin().T.view(-1)

    args = rand(2, 3, 4), torch.tensor([[0, 1], [3, 3]])
    assert_close(functionalize(vmap(f))(*args), loop(f)(*args))


def test_view_after_weight_norm_with_the_batch_of_gains_last():
    def f(g):
        return torch._weight_norm(v, g.view(1, 1, 1), 1).view(-1)

    v, gains = rand(4, 1, 3, 2)[..., 0], rand(96, 3)[5:6]
    assert_close(vmap(f, 1)(gains), loop(f, 1)(gains))


@pytest.mark.parametrize(
    "op",
    [torch.special.log_ndtr, lambda x: F.soft_margin_loss(x, x.sign(), reduction="none")],
    ids=["log_ndtr", "soft_margin_loss"],
)
def test_view_after_an_elementwise_rule_on_a_batch_between_two_dims(op):
    def f(x):
        return op(x).view(-1)

    xs = rand(3, 2, 4)
    assert_close(vmap(f, 1)(xs), loop(f, 1)(xs))


@pytest.mark.parametrize(
    "read",
    [
        lambda x, index: x.index_select(1, index),
        lambda x, index: x.index_select(0, index.repeat(3)),
        lambda x, index: F.embedding(index, x),
        lambda x, index: torch.ones_like(x).masked_scatter(x > 0, x),
        lambda x, index: x.narrow(0, index[0], 2).add_(1),
    ],
    ids=["few_columns", "many_rows", "embedding", "masked_scatter", "narrow"],
)
def test_an_operand_is_overwritten_before_the_backward(read):
    def f(x, index):
        x = x.clone()
        picked = read(x, index)
        x.mul_(2)
        return picked.sin().sum() + x.sin().sum()

    xs, indices = rand(2, 4, 3).requires_grad_(), torch.tensor([[0, 2], [1, 1]])
    got, expected = (plain_grad(lambda x, m=m: m(f)(x, indices).sum(), xs) for m in (vmap, loop))
    assert_close(got, expected)


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("reduce", ["mean", "amax", "amin"])
@pytest.mark.parametrize("name", ["index_reduce", "index_reduce_"])
def test_forward_mode_through_index_reduce(name, reduce, include_self):
    def f(x, source):
        return getattr(x.clone(), name)(1, index, source, reduce, include_self=include_self)

    args, index = (rand(2, 3, 2), rand(2, 4, 2)), torch.tensor([0, 2, 0, 0])
    assert_close(jacfwd(f, (0, 1))(*args), plain_jacobian(f, args))


def test_forward_mode_through_conv_tbc():
    def f(*tensors):
        return torch.conv_tbc(*tensors, 1)

    args = rand(5, 2, 3), rand(2, 3, 4), rand(4)
    assert_close(jacfwd(f, (0, 1, 2))(*args), plain_jacobian(f, args))


@pytest.mark.parametrize("padding_idx", [None, -1])
def test_only_an_outer_derivative_wants_the_table_of_embedding_bag(padding_idx):
    def loss(scale):
        return (scale * F.embedding_bag(words, table, padding_idx=padding_idx)).sin().sum()

    table, scale, words = rand(4, 3).requires_grad_(), rand(), torch.tensor([[0, 3], [1, 1]])
    slopes = grad(loss)(scale), plain_grad(loss, scale.clone().requires_grad_())
    assert_close(*(torch.autograd.grad(slope, table) for slope in slopes))
