import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.stand_ins import needs_a_gpu, stand_ins

ROW_WISE = [1]


def scales(*shape):
    return torch.rand(shape) + 0.5


def as_float8(x):
    return x.to(torch.float8_e4m3fn)


def by_columns(b):
    """As the CUDA kernels want their second factor."""
    return as_float8(b.mT.contiguous()).mT


@example(aten._scaled_mm)
def one_scale_each(op, n):
    def product(a, b, scale_a, scale_b):
        return op(as_float8(a), by_columns(b), scale_a, scale_b, out_dtype=torch.float32)

    return Call(product, rand(n, 16), rand(16, n), scales(), scales())


def row_wise_kernel(a, b, scale_a, recipe_a, _, scale_b, recipe_b, __, bias, dtype, *options):
    assert a.stride(1) == b.stride(0) == 1
    assert recipe_a == recipe_b == ROW_WISE
    assert (scale_a[0].shape, scale_b[0].shape) == ((a.size(0), 1), (1, b.size(1)))
    return ((a.float() @ b.float()) * scale_a[0] * scale_b[0] + bias).to(dtype)


def cpu_kernel():
    """torch 2.11 has this op on CUDA alone."""
    return stand_ins(_scaled_mm_v2=row_wise_kernel)


@example(
    aten._scaled_mm_v2, context=cpu_kernel if needs_a_gpu(aten._scaled_mm_v2.default) else None
)
def row_wise(op, n):
    def product(a, b, scale_a, scale_b, bias):
        scaling = ([scale_a], ROW_WISE, [0], [scale_b], ROW_WISE, [0])
        return op(as_float8(a), by_columns(b), *scaling, bias, torch.float32)

    return Call(product, rand(n, 16), rand(16, n), scales(n, 1), scales(1, n), scales(n))
