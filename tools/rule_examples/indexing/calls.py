import torch
from torch.func import grad

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.rule_examples.differentiated import tangent_of


def places(size, *shape):
    return torch.randint(size, shape)


def distinct(size, count):
    return torch.randperm(size)[:count]


def flags(*shape):
    return torch.rand(shape) < 0.5


def gradient(op):
    """The per-sample gradient of the op, which may write to its first argument."""

    def loss(x, dim, index, source, *rest):
        target = x + index.new_zeros(x.shape) + source.new_zeros(x.shape)  # Batched if any is.
        return op(target, dim, index, source, *rest).sin().sum()

    return grad(loss, (0, 3))


@example(aten.scatter_.src)
def scatter_source(op, n):
    return Call(op, rand(n, n), 1, rand(n, n).argsort(1), rand(n, n))


@example(aten.scatter_.reduce)
def scatter_multiply(op, n):
    return Call(op, rand(n, n), 0, places(n, n, n), rand(n, n), reduce="multiply")


@example(aten.scatter_.value)
def scatter_number(op, n):
    return Call(op, rand(n, n), -1, places(n, n, 2), 0.5)


@example(aten.scatter_.value_reduce)
def scatter_add_number(op, n):
    return Call(op, rand(n, n), -1, places(n, n, n), 0.5, reduce="add")


# Whole rows are moved only from a certain size on.
EDGES, WIDTH = 180, 64


def with_row_index(op, *args):
    def call(x, index, *source):
        return op(x, 0, index[:, None].expand(-1, WIDTH), *source, *args)

    return call


@example(aten.gather.default)
def gather_rows(op, n):
    return Call(with_row_index(op), rand(n, WIDTH), places(n, EDGES))


@example(aten.gather.default)
def gather_from_parameter(op, n):
    table = rand(n, 4 * n).requires_grad_()
    return Call(lambda index: op(table, -1, index).detach(), places(4 * n, n, n))


@example(aten.scatter.value)
def fill_rows(op, n):
    return Call(with_row_index(op, 0.5), rand(n, WIDTH), places(n - 1, EDGES))


@example(aten.scatter_add.default, aten.scatter_add_.default)
def add_rows(op, n):
    return Call(with_row_index(op), rand(n, WIDTH), places(n, EDGES), rand(EDGES, WIDTH))


@example(aten.scatter_reduce.two, aten.scatter_reduce_.two)
def reduce_rows(op, n):
    return Call(with_row_index(op, "amax"), rand(n, WIDTH), places(n, EDGES), rand(EDGES, WIDTH))


@example(aten.scatter_reduce.two, aten.scatter_reduce_.two)
def scatter_product_gradient(op, n):
    factors = rand(n, n) * flags(n, n)
    return Call(gradient(op), rand(n, n), 1, places(n, n, n), factors, "prod")


@example(aten.scatter_reduce.two)
def row_maxima_gradient(op, n):
    maxima = with_row_index(op, "amax")
    loss = grad(lambda x, index, source: maxima(x, index, source).sin().sum(), (0, 2))
    return Call(loss, rand(n, WIDTH), places(n, EDGES), rand(EDGES, WIDTH))


@example(aten.index_reduce, aten.index_reduce_)
def index_product_gradient(op, n):
    return Call(gradient(op), rand(n, n), 0, places(n, n), rand(n, n) * flags(n, n), "prod")


@example(aten.select_scatter)
def one_column(op, n):
    return Call(op, rand(n, n), rand(n), 1, -2)


@example(aten.slice_scatter)
def all_but_the_ends(op, n):
    return Call(op, rand(n, n), rand(n, n - 2), 1, 1, -1)


@example(aten.cummaxmin_backward)
def running_maximum(op, n):
    x = rand(n, n)
    return Call(op, rand(n, n), x, x.cummax(1).indices, 1)


@example(aten.index_select.default)
def select_rows(op, n):
    return Call(op, rand(n, n), 0, places(n, n))


@example(aten.index_add.default, aten.index_add_.default)
def add_at_rows(op, n):
    return Call(op, rand(n, n), 0, places(n, n), rand(n, n))


@example(aten.index_copy, aten.index_copy_)
def copy_to_rows(op, n):
    return Call(op, rand(n, n), 0, distinct(n, n // 2), rand(n // 2, n))


@example(aten.index_reduce, aten.index_reduce_)
def mean_at_rows(op, n):
    return Call(op, rand(n, n), 0, places(n, n), rand(n, n), "mean", include_self=False)


@example(aten.index_reduce, aten.index_reduce_)
def tangent_of_mean_at_rows(op, n):
    index = places(n, n)

    def mean(x, source):
        return op(x + source.new_zeros(()), 0, index, source, "mean")

    return tangent_of(mean, rand(n, n), rand(n, n))


@example(aten.index_fill.int_Scalar, aten.index_fill_.int_Scalar)
def fill_with_number(op, n):
    return Call(op, rand(n, n), 0, places(n, n // 2), 0.5)


@example(aten.index_fill.int_Tensor, aten.index_fill_.int_Tensor)
def fill_with_tensor(op, n):
    return Call(op, rand(n, n), 0, places(n, n // 2) - 1, rand())


@example(aten.index_fill.int_Tensor, aten.index_fill_.int_Tensor)
def fill_value_gradient(op, n):
    return Call(gradient(op), rand(n, n), 0, distinct(n, n // 2).repeat(2), rand())


@example(aten.take)
def take(op, n):
    return Call(op, rand(n, n), places(n * n, n, n) - n)


@example(aten.put, aten.put_)
def put(op, n):
    return Call(op, rand(n, n), places(n * n, n, n), rand(n * n), True)


@example(aten.masked_fill.Tensor, aten.masked_fill_.Tensor)
def masked_fill(op, n):
    return Call(op, rand(n, n), flags(n, n), rand())


@example(aten.masked_scatter, aten.masked_scatter_)
def masked_scatter(op, n):
    return Call(op, rand(n, n), flags(n, n), rand(n, n))


@example(aten.masked_scatter_backward)
def masked_scatter_backward(op, n):
    return Call(op, rand(n, n), flags(n, n), [n, n])


@example(aten.masked_select_backward)
def masked_select_backward(op, n):
    return Call(op, rand(n * n), rand(n), flags(n, n))


@example(aten.nonzero_static)
def nonzero_static(op, n):
    return Call(op, flags(n, n), size=n * n // 2)


@example(aten.isin.Tensor_Tensor)
def among_many(op, n):
    return Call(op, places(8 * n, n, n), places(8 * n, 3 * n))


@example(aten.isin.Tensor_Scalar)
def is_a_number(op, n):
    return Call(op, places(3, n, n), 1, invert=True)


@example(aten.isin.Scalar_Tensor)
def holds_a_number(op, n):
    return Call(op, 0.0, rand(n, n).clamp_min(0))


@example(aten.searchsorted.Tensor)
def among_few_edges(op, n):
    return Call(lambda steps, x: op(steps.abs().cumsum(0) - 2, x), rand(7), rand(n, n))


@example(aten.searchsorted.Scalar)
def place_of_a_number(op, n):
    return Call(lambda x: op(x.cumsum(0), 2.0, right=True), rand(n * n).abs())


@example(aten.repeat_interleave.Tensor)
def repeats(op, n):
    counts = places(4, n * n)
    return Call(op, counts, output_size=int(counts.sum()))


def segment_lengths(n):
    return torch.bincount(places(n // 2, n), minlength=n // 2 + 1)


@example(aten.segment_reduce)
def segment_maxima(op, n):
    return Call(op, rand(n, n), "max", lengths=segment_lengths(n))


@example(aten._segment_reduce_backward)
def segment_means_backward(op, n):
    results = rand(n // 2 + 1, n), rand(n // 2 + 1, n)
    return Call(op, *results, rand(n, n), "mean", lengths=segment_lengths(n))


def with_shared_mask(op, n):
    mask = torch.eye(n, dtype=torch.bool)
    return lambda x, index, *values: op(x, [mask, index], *values)


@example(aten.index.Tensor)
def read_by_mask_and_index(op, n):
    return Call(with_shared_mask(op, n), rand(n, n, 3), places(3, n))


@example(aten.index_put.default)
def write_by_mask_and_index(op, n):
    return Call(with_shared_mask(op, n), rand(n, n, 3), places(3, n), rand(n))


@example(aten.index_put_, aten._index_put_impl_)
def write_columns(op, n):
    return Call(op, rand(n, n), [None, distinct(n, n)], rand(n, n))


@example(aten.index_put.default, aten.index_put_, aten._index_put_impl_)
def write_under_mask(op, n):
    return Call(op, rand(n, n), [flags(n)], rand(n))
