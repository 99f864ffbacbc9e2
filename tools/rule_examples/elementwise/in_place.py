import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand

ARITHMETIC = "float_power_ floor_divide_ fmod_ remainder_ subtract_"
COMPARISONS = "eq_ ne_ lt_ le_ gt_ ge_ not_equal_ less_ less_equal_ greater_ greater_equal_"
BINARY = [getattr(aten, name) for name in f"{ARITHMETIC} {COMPARISONS}".split()]


def positive(*shape):
    return rand(*shape).abs() + 0.5


@example(aten.square_, aten.gelu_, aten.fix_, aten.negative_)
def unary(op, n):
    return Call(op, 3 * rand(n, n))


@example(aten.conj_physical_)
def complex_matrix(op, n):
    return Call(op, rand(n, n, dtype=torch.complex128))


@example(aten.polygamma_)
def with_integer(op, n):
    return Call(op, positive(n, n), 2)


@example(*(op.Scalar for op in BINARY), aten.xlogy_.Scalar_Other, aten._add_relu_.Scalar)
@example(aten.divide_.Scalar, aten.clamp_.default, aten.clip_.default)
def with_number(op, n):
    return Call(op, positive(n, n), 0.75)


@example(aten.div_.Scalar_mode)
def rounded_quotient(op, n):
    return Call(op, rand(n, n), 0.3, rounding_mode="floor")


@example(*(op.Tensor for op in BINARY), aten.xlogy_.Tensor, aten._add_relu_.Tensor)
@example(aten.pow_.Tensor, aten.clamp_.Tensor, aten.clip_.Tensor, aten.hypot_, aten.ldexp_)
@example(aten.igamma_, aten.igammac_, aten.heaviside_, aten.nextafter_)
def with_row(op, n):
    return Call(op, positive(n, n), positive(n))


@example(aten.addcmul_, aten.addcdiv_)
def ternary(op, n):
    return Call(op, rand(n, n), rand(n), positive(n, n), value=0.5)


@example(aten.lerp_.Scalar)
def one_weight(op, n):
    return Call(op, rand(n, n), rand(n), 0.3)


@example(aten.lerp_.Tensor)
def many_weights(op, n):
    return Call(op, rand(n, n), rand(n), rand(n, 1))
