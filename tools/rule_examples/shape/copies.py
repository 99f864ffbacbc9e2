import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.rule_examples.differentiated import tangent_of

ARGUMENTS = {
    aten.permute_copy.default: [[2, 0, 1]],
    aten.transpose_copy.int: [0, -1],
    aten.moveaxis.int: [0, -1],
    aten.squeeze_copy.default: [],
    aten.squeeze_copy.dim: [1],
    aten.squeeze_copy.dims: [[0, 1]],
    aten.unsqueeze_copy.default: [-1],
    aten.view_copy.dtype: [torch.int64],
    aten.view.dtype: [torch.int64],
    aten.unbind_copy.int: [1],
    aten.select_copy.int: [-1, 1],
    aten.slice_copy.Tensor: [0, 1, None, 2],
    aten.detach_copy.default: [],
    aten.fill.Scalar: [2.5],
    aten.zero.default: [],
}


@example(*ARGUMENTS)
def with_unit_dim(op, n):
    return Call(op, rand(n, 1, n + 1), *ARGUMENTS[op])


@example(aten.t_copy, aten.view_as_complex_copy)
def pairs(op, n):
    return Call(lambda x: op(x.clone(memory_format=torch.contiguous_format)), rand(n * n // 2, 2))


@example(aten.view_as_real_copy, aten._conj_copy, aten._neg_view_copy)
def complex_matrix(op, n):
    return Call(op, rand(n, n, dtype=torch.complex128))


@example(aten.chalf)
def to_half(op, n):
    return Call(lambda x: torch.view_as_real(op(x)), rand(n, n, dtype=torch.complex64))


@example(aten.split_copy)
def halves(op, n):
    return Call(op, rand(n, n), n // 2, -1)


@example(aten.unsafe_split_with_sizes)
def first_row_and_rest(op, n):
    return Call(op, rand(n, n), [1, n - 1])


@example(aten.diagflat)
def above_diagonal(op, n):
    return Call(op, rand(2, n // 2), 1)


@example(aten.native_channel_shuffle)
def two_groups(op, n):
    return Call(op, rand(2, n, n // 2), 2)


@example(aten.fill.Tensor, aten.fill_.Tensor)
def one_value(op, n):
    return Call(op, rand(n, n), rand())


@example(aten.copy.default)
def broadcast_and_cast(op, n):
    return Call(op, rand(n, n), rand(n, dtype=torch.float32))


@example(aten.fill_.Tensor)
def tangent_of_the_value(op, n):
    return tangent_of(lambda x, value: op(x * value.detach(), value), rand(n, n), rand())


@example(aten.flatten_dense_tensors)
def matrix_and_vector(op, n):
    return Call(op, [rand(n, n), rand(n)])


@example(aten.unflatten_dense_tensors)
def into_matrix_and_vector(op, n):
    return Call(op, rand(n * n + n), [rand(n, n), rand(n)])


@example(aten.clone)
def of_patches(op, n):
    def patches(x):
        return op(x.transpose(1, 2), memory_format=torch.contiguous_format)

    return Call(patches, rand(n // 2, 2, n // 2, 2))
