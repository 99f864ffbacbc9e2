import pytest
import torch
from torch import tensor as T
from torch.func import grad, vmap
from torch.testing import assert_close

import batchrules
from batchrules.authoring import aten
from batchrules.rules.indexing import whole_rows
from tests.helpers import rand, served
from tests.rules.indexing.helpers import autograd_gradients, check_outcome

pytestmark = pytest.mark.filterwarnings("ignore")


def test_select_scatter_counts_the_source_once():
    def total(source):
        return vmap(lambda x, s: x.select_scatter(s, 0, 0))(torch.zeros(3, 5, 2), source).sum()

    assert grad(total)(torch.ones(3, 2)).tolist() == [[1, 1]] * 3


@pytest.mark.parametrize(
    "put",
    [
        lambda x, s: x.select_scatter(s[0], -1, -1),
        lambda x, s: x.slice_scatter(s, 0, -2),
        lambda x, s: x.slice_scatter(s, 0, 0, 99, 2),
        lambda x, s: x.bfloat16().select_scatter(s[0].float(), 0, 1).double(),
        lambda x, s: x.diagonal_scatter(s[0]),
    ],
)
@pytest.mark.parametrize("in_dims", [(0, 0), (None, 0), (2, None)])
def test_gradients_of_the_view_scatters(put, in_dims):
    x, source = (
        rand(*shape) if dim is None else rand(3, *shape)
        for shape, dim in zip([(3, 3), (2, 3)], in_dims, strict=True)
    )
    batchrules.check(put, x, source, in_dims=in_dims)
    assert_close(*autograd_gradients(put, x, source, in_dims=in_dims))


@pytest.mark.parametrize(
    "put",
    [
        lambda x: x.select_scatter(x[0], 0, 3),
        lambda x: x.select_scatter(x[0, :1], 0, 0),
        lambda x: x[0, 0].select_scatter(x[0, 0], 0, 0),
        lambda x: x.slice_scatter(x, 0, 1),
        lambda x: x[0, 0].slice_scatter(x[0, 0]),
    ],
)
def test_view_scatters_refuse_what_the_loop_does(put):
    with pytest.raises((IndexError, RuntimeError)):
        put(rand(3, 3))
    check_outcome(put, rand(3, 3, 3))


@pytest.mark.parametrize(
    ("expand", "is_by_rows"),
    [
        (lambda i: i[:, :, None].expand(2, 5, 16), True),
        (lambda i: i[:1, :, None].expand(2, 5, 16), True),
        (lambda i: i[:1, :, None].expand(1, 5, 16), False),
        (lambda i: i[:, :, None].expand(2, 5, 15), False),
        (lambda i: i[:, :4, None].expand(2, 4, 16), False),
        (lambda i: (i[:, :, None] + torch.arange(16)) % 3, False),
    ],
)
def test_only_an_index_of_whole_rows_leaves_the_built_in_rule(expand, is_by_rows, monkeypatch):
    monkeypatch.setattr(whole_rows, "MIN_ELEMENTS", 1)
    args = rand(4, 2, 3, 16), torch.randint(3, (4, 2, 5)), rand(4, 2, 5, 16)
    with served(aten.scatter_add.default) as seen:
        batchrules.check(lambda x, i, s: x.scatter_add(-2, expand(i), s), *args)
    assert bool(seen) == is_by_rows


def test_put_writes_through_to_a_transposed_slice():
    x = torch.zeros(2, 2, 3)
    vmap(lambda x, i: x.t().put_(i, T([1.0])))(x, T([[1], [-2]]))
    assert x.tolist() == [[[0, 0, 0], [1, 0, 0]], [[0, 0, 1], [0, 0, 0]]]


# By slice: no zero, one zero, two zeros and three zeros that meet at place 0.
FACTORS = T([[2.0, 3, 4, 5], [0, 3, 4, 5], [0, 0, 4, 0], [0, 0, 0, 5]], dtype=torch.float64)
PLACES = T([0, 0, 0, 2])


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize(
    "name", ["scatter_reduce", "scatter_reduce_", "index_reduce", "index_reduce_"]
)
def test_per_sample_gradients_of_products_with_zeros(name, include_self):
    def loss(x, factors):
        result = getattr(x + 0, name)(0, PLACES, factors, "prod", include_self=include_self)
        return (result + 1).square().sum()

    x = rand(4, 3) * T([1, 1, 0])
    leaves = x.clone().requires_grad_(), FACTORS.clone().requires_grad_()
    expected = torch.autograd.grad(batchrules.loop(loss)(*leaves).sum(), leaves)
    assert_close(vmap(grad(loss, (0, 1)))(x, FACTORS), expected)


def test_second_derivative_of_a_product_is_exact_at_zeros():
    def product(factors):
        return factors.new_ones(3).scatter_reduce(0, PLACES, factors, "prod")[0]

    hessians = vmap(torch.func.jacrev(grad(product)))(FACTORS)
    for hessian, (a, b, c, _) in zip(hessians, FACTORS.tolist(), strict=True):
        assert hessian[:3, :3].tolist() == [[0, c, b], [c, 0, a], [b, a, 0]]


def test_jacobian_of_a_product_with_two_zeros():
    def products(factors):
        return factors.new_ones(3).scatter_reduce(0, PLACES, factors, "prod")

    assert torch.func.jacrev(products)(FACTORS[2]).tolist() == [[0] * 4, [0] * 4, [0, 0, 0, 1]]


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_ties_share_the_gradient_as_in_eager(reduce, include_self, monkeypatch):
    monkeypatch.setattr(whole_rows, "MIN_ELEMENTS", 1)

    def loss(x, index, src):
        return x.scatter_reduce(0, index, src, reduce, include_self=include_self).exp().sum()

    x, index, src = rand(6, 3, 2).round(), torch.randint(3, (6, 5, 2)), rand(6, 5, 2).round()
    src[0, 0, 0] = torch.nan
    with served(aten.scatter_reduce.two) as seen:
        actual = vmap(grad(loss, (0, 2)))(x, index, src)
    assert {entry.name for entry in seen} == {"extremum"}
    total = batchrules.loop(loss)(x.requires_grad_(), index, src.requires_grad_()).sum()
    assert_close(actual, torch.autograd.grad(total, (x, src)), equal_nan=True)
