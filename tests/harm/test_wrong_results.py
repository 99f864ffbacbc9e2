"""Programs that could give a wrong result in silence."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functionalize, grad, jvp, vjp, vmap
from torch.testing import assert_close

from batchrules import loop, sequential
from tests.harm.helpers import plain_grad
from tests.helpers import check_refusal, rand
from tools.fuzz import formulas


def check_no_grad(op, x, is_mapped):
    def f(x):
        with torch.no_grad():
            frozen = op(x)
        return (frozen.sin().sum() * x.square()).sum()

    x.requires_grad_()
    got = vmap(grad(f))(x) if is_mapped else grad(f)(x)
    expected = loop(lambda x: plain_grad(f, x))(x) if is_mapped else plain_grad(f, x)
    assert_close(*(torch.autograd.grad(g.sum(), x)[0] for g in (got, expected)))


def test_no_grad_stops_an_outer_derivative_of_cdist():
    y = rand(30, 3)
    check_no_grad(lambda x: torch.cdist(x, y), rand(30, 3), is_mapped=False)


def test_no_grad_stops_an_outer_derivative_of_group_norm():
    check_no_grad(nn.GroupNorm(2, 4).double(), rand(3, 2, 4, 5), is_mapped=True)


def test_a_zero_in_one_slice_leaves_the_cumprod_gradient_of_another_alone():
    x = torch.ones(2, 256)
    x[1, :128], x[1, 128:] = 0.6, 2.1
    f = vmap(grad(lambda x: x.cumprod(0).sum()))
    before = f(x)[1]
    assert before.isfinite().all()
    x[0, 5] = 0
    assert torch.equal(f(x)[1], before)


def test_cumprod_gradient_is_finite_before_a_zero_although_the_rest_overflows():
    def f(x):
        return x.cumprod(0)[:5].sum()

    x = torch.full((40,), 2.0).half()
    x[3] = 0
    assert_close(grad(f)(x)[:3], torch.autograd.grad(f(x.requires_grad_()), x)[0][:3])


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_tangent_of_index_reduce_by_product():
    def f(source):
        index = torch.tensor([[0, 0, 1], [1, 1, 0]])
        return vmap(lambda i: torch.ones(2).index_reduce(0, i, source, "prod"))(index)

    _, tangent = jvp(f, (torch.tensor([2.0, 3, 4]),), (torch.ones(3),))
    assert tangent.tolist() == [[5, 1], [1, 5]]


def test_tangent_of_scatter_reduce_by_product():
    """PyTorch's is zero."""

    def f(source):
        return torch.ones(2).scatter_reduce(0, torch.tensor([0, 0, 1]), source, "prod")

    assert jvp(f, (torch.tensor([2.0, 3, 4]),), (torch.ones(3),))[1].tolist() == [5, 1]


def test_scatter_reduce_multiplies_in_an_order_that_does_not_overflow():
    def f(source):
        return torch.tensor([1e-30]).scatter_reduce(0, torch.tensor([0, 0]), source, "prod")

    assert_close(vjp(f, torch.tensor([1e20, 1e20]))[0], torch.tensor([1e10]))


def test_two_windows_at_batched_starts_see_each_others_writes():
    def f(x, i):
        x = x.clone()
        a, b = x.narrow(0, i, 2), x.narrow(0, i + 1, 2)
        a.add_(1), b.add_(1)
        return x

    args = torch.zeros(3, 5), torch.arange(3)
    assert_close(vmap(f)(*args), loop(f)(*args))


def test_a_window_takes_the_writes_of_init_and_foreach():
    def f(x, i):
        x = x.clone()
        nn.init.constant_(x.narrow(0, i, 1), 1.0)
        torch._foreach_add_([x.narrow(0, i + 1, 1)], 1)
        return x

    args = torch.zeros(3, 5), torch.arange(3)
    assert_close(vmap(f)(*args), loop(f)(*args))


def test_a_write_over_an_operand_is_refused():
    def f(x):
        y = x.clone()
        return y[1:].addcmul_(y[:-1], y[:-1])

    check_refusal(f, rand(3, 5))


def test_histc_over_a_huge_range_takes_the_bin_of_the_loop():
    def f(x):
        return x.histc(17, -1e38, 1e38)

    assert_close(vmap(f)(torch.zeros(2, 4)), loop(f)(torch.zeros(2, 4)))


def test_grid_sample_keeps_an_infinite_pixel_under_two_derivatives():
    def f(grid):
        return F.grid_sample(image, grid, padding_mode="border", align_corners=True)

    image, grid = rand(1, 1, 3, 3), torch.full((1, 1, 1, 2), 1.5).double()
    image[0, 0, 2, 2] = torch.inf
    assert vjp(lambda grid: vjp(f, grid)[0], grid)[0].item() == torch.inf


def test_randn_like_with_a_generator_follows_randomness():
    generator = torch.Generator().manual_seed(0)

    def draw(randomness):
        f = vmap(lambda x: torch.randn_like(x, generator=generator), randomness=randomness)
        return f(torch.ones(2, 5))

    assert torch.equal(*draw("same"))
    assert not torch.equal(*draw("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        draw("error")


def test_running_statistics_batched_along_their_last_dim_under_vjp():
    def norm(x, mean, var):
        return F.batch_norm(x, mean, var, training=True)

    x, mean, var = rand(3, 4, 2), rand(2, 3), rand(2, 3).exp()
    statistics = mean.clone(), var.clone()
    got, _ = vjp(lambda x: vmap(norm, (0, 1, 1))(x, *statistics), x)
    assert_close(got, loop(norm, (0, 1, 1))(x, mean, var))
    assert_close(statistics, (mean, var))


def test_backward_through_the_gradient_of_weight_norm():
    """PyTorch takes the norms for constants."""
    v, g = rand(3, 4).requires_grad_(), rand(3, 1)
    got = grad(lambda v: torch._weight_norm(v, g, 0).sin().sum())(v)
    expected = plain_grad(lambda v: (v * g / v.norm(dim=1, keepdim=True)).sin().sum(), v)
    assert_close(*(torch.autograd.grad(y.square().sum(), v) for y in (got, expected)))


def test_gradient_of_a_tangent_of_solve():
    """PyTorch takes the LU factors for constants."""
    a, b = rand(3, 3) + 6 * torch.eye(3), rand(3, 1)
    got = grad(lambda a: jvp(lambda b: torch.linalg.solve(a, b), (b,), (b,))[1].sum())(a)
    assert_close(got, plain_grad(lambda a: (a.inverse() @ b).sum(), a.requires_grad_()))


SOLVED = {
    "det": (torch.linalg.det, formulas.det),
    "slogdet": (lambda a: torch.linalg.slogdet(a)[1], lambda a: formulas.det(a).abs().log()),
    "solve": (lambda a: torch.linalg.solve(a, a.T), lambda a: a.inverse() @ a.T),
    "vector": (lambda a: torch.linalg.solve(a, a[0]), lambda a: a.inverse() @ a[0]),
    "right": (
        lambda a: torch.linalg.solve(a, a.T[:2], left=False),
        lambda a: a.T[:2] @ a.inverse(),
    ),
}


@pytest.mark.parametrize("name", SOLVED)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("place", range(3), ids=["inside", "between", "outside"])
def test_second_tangent_of_a_solver_under_functionalize(name, dtype, place):
    """PyTorch's is wrong, and between the two its own factorization raises."""
    function, formula = SOLVED[name]
    matrices, direction = torch.randn(2, 3, 3, dtype=dtype), torch.randn(3, 3, dtype=dtype)
    matrices[0] += 6 * torch.eye(3).roll(1, 0)  # Its rows are swapped in a cycle.
    matrices[1] += 6 * torch.eye(3).flip(0)

    def tangent(f):
        return lambda a: jvp(f, (a,), (direction,))[1]

    def plain_tangent(f):
        return lambda a: torch.autograd.functional.jvp(f, a, direction, create_graph=True)[1]

    transforms = [tangent, tangent]
    transforms.insert(place, functionalize)
    for transform in transforms:
        function = transform(function)
    expected = loop(plain_tangent(plain_tangent(formula)))(matrices)
    assert_close(function(matrices[0]), expected[0])
    assert_close(vmap(function)(matrices), expected)


def test_sequential_gives_each_slice_its_own_gradient_beside_a_shared_term():
    def loss(w, x):
        part = sequential(lambda x: (w * x).sum() if x.sum() > 0 else x.sum())
        return part(x) + w.square().sum()

    xs = torch.tensor([[1.0, 2], [-1, -1], [-2, -2]])
    got = vmap(grad(loss), (None, 0), randomness="different")(torch.zeros(2), xs)
    assert got.tolist() == [[1, 2], [0, 0], [0, 0]]


@pytest.mark.parametrize("last", [3.0, 0.0], ids=["equal singular values", "singular"])
def test_second_reverse_derivative_of_det(last):
    """PyTorch's is NaN where two singular values are equal."""
    a = torch.tensor([1.0, 3, last], dtype=torch.float64).diag().requires_grad_()
    first = grad(torch.linalg.det)(a)
    assert_close(first, plain_grad(formulas.det, a))
    if last:
        expected = plain_grad(lambda a: plain_grad(formulas.det, a).square().sum(), a)
        assert_close(torch.autograd.grad(first.square().sum(), a)[0], expected)


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm(4), nn.GroupNorm(1, 2), nn.InstanceNorm1d(2)], ids=str
)
def test_the_float16_tangent_of_a_norm_does_not_overflow(norm):
    x, tangent = (rand(1, 2, 4) / 100).half(), rand(1, 2, 4).half()
    _, exact = torch.autograd.functional.jvp(norm.double(), x.double(), tangent.double())
    assert_close(jvp(norm.half(), (x,), (tangent,))[1], exact.half())


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "max", "min"])
@pytest.mark.parametrize("initial", [None, 0.5])
@pytest.mark.parametrize("bounds", ["lengths", "offsets"])
def test_segments_of_shared_data(reduce, initial, bounds):
    def f(given):
        return torch.segment_reduce(data, reduce, initial=initial, **{bounds: given})

    data = rand(6, 2)
    data[3, 1] = torch.nan
    given = [[2, 0, 4], [1, 2, 3]] if bounds == "lengths" else [[1, 1, 4], [0, 3, 6]]
    assert_close(vmap(f)(torch.tensor(given)), loop(f)(torch.tensor(given)), equal_nan=True)


def test_segments_along_a_dim_of_size_one():
    def f(x):
        return torch.segment_reduce(x, "sum", lengths=torch.tensor([1]))

    x = rand(1, 1, 2, 3, 4)
    assert_close(vmap(vmap(f, 1))(x), x.transpose(1, 2))
