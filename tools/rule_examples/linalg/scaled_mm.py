import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand

ROW_WISE = [1]


def scales(*shape):
    return torch.rand(shape) + 0.5


def as_float8(x):
    return x.to(torch.float8_e4m3fn)


@example(aten._scaled_mm)
def one_scale_each(op, n):
    def product(a, b, scale_a, scale_b):
        return op(as_float8(a), as_float8(b), scale_a, scale_b, out_dtype=torch.float32)

    return Call(product, rand(n, 16), rand(16, n), scales(), scales())


@example(aten._scaled_mm_v2)
def row_wise(op, n):
    def product(a, b, scale_a, scale_b, bias):
        scaling = ([scale_a], ROW_WISE, [0], [scale_b], ROW_WISE, [0])
        return op(as_float8(a), as_float8(b), *scaling, bias, torch.float32)

    return Call(product, rand(n, 16), rand(16, n), scales(n, 1), scales(1, n), scales(n))
