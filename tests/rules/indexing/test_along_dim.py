import itertools

import pytest
import torch
from torch import tensor as T
from torch.func import grad, vmap
from torch.testing import assert_close

import batchrules
from batchrules.rules.indexing import whole_rows
from batchrules.testing import check_rule
from tests.helpers import rand
from tests.rules.indexing.helpers import autograd_gradients, check_outcome
from tools.memory import peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore")

CALLS = {
    "index_add": lambda x, dim, i, s: x.index_add(dim, i, s, alpha=-2),
    "index_add_": torch.Tensor.index_add_,
    "index_copy": torch.index_copy,
    "index_copy_": torch.Tensor.index_copy_,
    "index_reduce": lambda x, dim, i, s: x.index_reduce(dim, i, s, "mean", include_self=False),
    "index_fill": lambda x, dim, i, s: x.index_fill(dim, i, s.sum()),
    "index_fill_": lambda x, dim, i, s: x.index_fill_(dim, i, 3),
    "index_select": lambda x, dim, i, s: x.index_select(dim, i),
}


@pytest.mark.parametrize("name", CALLS)
def test_odd_shapes_are_taken_or_refused_as_in_the_loop(name):
    shapes = [(), (0,), (1,), (2,), (2, 1), (2, 2)]
    for x, index, source in itertools.product(shapes, [(), (0,), (1,), (1, 1)], shapes[:5]):
        args = rand(2, *x), torch.zeros(2, *index, dtype=torch.int64), rand(2, *source)
        check_outcome(lambda x, i, s: CALLS[name](x, -1, i, s), *args)


@pytest.mark.parametrize("name", CALLS)
def test_whole_rows_in_a_middle_dim(name, monkeypatch):
    monkeypatch.setattr(whole_rows, "MIN_ELEMENTS", 1)
    x, index, source = rand(2, 3, 4, 4), T([2, 0]), rand(2, 2, 4, 4)
    check_rule(lambda x, i, s: CALLS[name](x, 1, i, s), x, index, source)

    args = rand(2, *x.shape), T([[2, 0], [1, 2]]), rand(2, *source.shape)
    assert_close(*autograd_gradients(lambda x, i, s: CALLS[name](x + 0, 1, i, s) + s.sum(), *args))


def test_a_product_of_bfloat16_rows():
    args = rand(2, 3, 4).bfloat16(), T([[0, 2], [1, 0]]), rand(2, 2, 4).bfloat16()
    batchrules.check(lambda x, i, s: x.index_reduce(0, i, s, "prod"), *args)


def test_index_fill_of_a_shared_scalar():
    filled = vmap(lambda v: T(0.0).index_fill(0, T([0]), v))(T([1.0, 2, 3]))
    assert filled.tolist() == [1, 2, 3]


def test_index_fill_counts_from_the_end_of_its_own_slice():
    filled = vmap(lambda x, i: x.index_fill(0, i, 1))(torch.zeros(2, 3), T([[0], [-1]]))
    assert filled.tolist() == [[1, 0, 0], [0, 0, 1]]


def test_a_repeated_index_counts_once_in_the_gradient_of_the_fill_value():
    def total(value, index):
        return torch.zeros(3).index_fill(0, index, value).sum()

    values, indices = torch.ones(2), T([[0, 0], [1, 2]])
    assert vmap(grad(total))(values, indices).tolist() == [1, 2]
    assert grad(lambda v: vmap(total)(v, indices).sum())(values).tolist() == [1, 2]


@pytest.mark.parametrize(
    "pick", [lambda x, i: x.index_select(0, i), lambda x, i: x.gather(0, i[:, None].expand(2, 8))]
)
def test_picking_from_a_shared_table_makes_one_gradient(pick):
    table, index = rand(512, 8).requires_grad_(), torch.randint(512, (64, 2))
    peak = peak_bytes(lambda: vmap(lambda i: pick(table, i))(index).sum().backward())
    assert peak < 3 * table.nbytes
    assert_close(*autograd_gradients(pick, table.detach(), index, in_dims=(None, 0)))


@pytest.mark.parametrize("name", CALLS)
def test_kernel_calls_do_not_grow_with_the_batch(name):
    def calls(size):
        args = rand(size, 3, 2), torch.randint(3, (size, 2)), rand(size, 2, 2)
        with torch.profiler.profile() as profile:
            vmap(lambda x, i, s: CALLS[name](x, 0, i, s))(*args)
        return len(profile.events())

    assert calls(4) >= calls(40)
