import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vjp

from batchrules.core.ops import aten
from tools.rule_examples import Call, coords, example, rand
from tools.rule_examples.distance import points
from tools.rule_examples.grid_sample import cudnn_sampler


def tangent_of(function, *tensors):
    return Call(lambda *xs: jvp(function, xs, tuple(x.cos() for x in xs))[1], *tensors)


def tangent_of_pullback(function, *tensors):
    """The forward runs before the jvp starts, so only its backward op meets forward mode."""

    def call(*xs):
        result, pullback = vjp(function, *xs)
        return jvp(pullback, (result,), (result.cos(),))[1]

    return Call(call, *tensors)


def derivative(op):
    return tangent_of_pullback if "backward" in op.name() else tangent_of


def sampling(n, axes, dtype=torch.float64):
    sizes = (n // 2, n // 4 + 1, 2)[:axes]
    return rand(1, 2, *sizes, dtype=dtype), coords(1, *sizes, axes, dtype=dtype)


def self_attention(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


@example(
    aten.grid_sampler,
    aten.grid_sampler_2d,
    aten.grid_sampler_3d,
    aten.grid_sampler_2d_backward,
    aten.grid_sampler_3d_backward,
)
def sample_derivative(op, n):
    forward = aten.grid_sampler if "backward" in op.name() else op
    tensors = sampling(n, 3 if "3d" in op.name() else 2)
    return derivative(op)(lambda *xs: forward(*xs, 0, 0, False), *tensors)


@example(aten._grid_sampler_2d_cpu_fallback, aten._grid_sampler_2d_cpu_fallback_backward)
def fallback_derivative(op, n):
    forward = aten._grid_sampler_2d_cpu_fallback
    return derivative(op)(lambda *xs: forward(*xs, 0, 0, False), *sampling(n, 2, torch.float32))


@example(aten.cudnn_grid_sampler, aten.cudnn_grid_sampler_backward, context=cudnn_sampler)
def cudnn_derivative(op, n):
    return derivative(op)(aten.cudnn_grid_sampler, *sampling(n, 2))


@example(aten.cdist, aten._cdist_forward, aten._cdist_backward)
def cdist_derivative(op, n):
    forward = aten.cdist if "backward" in op.name() else op
    return derivative(op)(lambda *xs: forward(*xs, 1.0, None), *points(n // 2))


@example(aten.pdist, aten._pdist_forward, aten._pdist_backward)
def pdist_derivative(op, n):
    return derivative(op)(aten.pdist if "backward" in op.name() else op, points(n // 2)[0])


@example(
    aten.scaled_dot_product_attention, aten._scaled_dot_product_flash_attention_for_cpu_backward
)
def attention_derivative(op, n):
    return derivative(op)(self_attention, rand(1, 2, n // 2, n // 8 + 2))


@example(aten.layer_norm, aten.batch_norm, aten.instance_norm)
def normalization_curvature(op, n):
    options = ([n],) if "layer" in op.name() else (*[None] * 4, True, 0.1, 1e-5, False)
    return tangent_of(grad(lambda x: op(x, *options).sin().sum()), rand(1, n, n))
