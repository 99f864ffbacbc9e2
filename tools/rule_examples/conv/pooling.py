import torch
import torch.nn.functional as F
from torch.func import jvp

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


def images(op, n, count=2):
    """The kernel's size, and a few images or volumes of two channels."""
    size = [n // 2 + 2] * 2 if "2d" in op.name() else [4, 4, n * n // 64 + 4]
    return [2] * len(size), rand(count, 2, *size)


def fractional_arguments(op, n, count=2):
    kernel, x = images(op, n, count)
    samples = torch.rand(count, 2, len(kernel), dtype=x.dtype)
    return x, kernel, [size // 2 for size in x.shape[2:]], samples


def max_pool(x, kernel):
    return (F.max_pool2d if len(kernel) == 2 else F.max_pool3d)(x, kernel, return_indices=True)


def channels_last(x):
    return x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


@example(aten.fractional_max_pool2d, aten.fractional_max_pool3d)
def two_images(op, n):
    return Call(op, *fractional_arguments(op, n))


@example(aten.fractional_max_pool2d, aten.fractional_max_pool3d)
def lone_image(op, n):
    x, *others = fractional_arguments(op, n)
    return Call(op, x[0], *others)


@example(aten.fractional_max_pool2d_backward, aten.fractional_max_pool3d_backward)
def gradient(op, n):
    x, kernel, size, samples = fractional_arguments(op, n, count=1)
    forward = aten.fractional_max_pool2d if len(kernel) == 2 else aten.fractional_max_pool3d
    pooled, indices = forward(x, kernel, size, samples)
    return Call(op, pooled, x, kernel, size, indices)


@example(aten.avg_pool2d.default, aten.avg_pool2d_backward.default)
def by_halves(op, n):
    cotangent = [rand(1, 2, n // 4, n // 2)] * ("backward" in op.name())
    return Call(op, *cotangent, rand(1, 2, n // 2, n), [2, 2], [], [0, 0], False, True, None)


@example(aten.max_unpool2d, aten.max_unpool3d)
def after_pooling(op, n):
    kernel, x = images(op, n)
    strides_and_padding = [] if len(kernel) == 2 else [kernel, [0, 0, 0]]
    return Call(op, *max_pool(x, kernel), x.shape[2:], *strides_and_padding)


@example(aten.max_unpool2d, aten.max_unpool3d)
def with_channels_last(op, n):
    pooled, indices, *args = after_pooling(op, n).args
    return Call(lambda x, i: op(x, channels_last(i), *args), pooled, indices)


@example(aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward)
def tangent_with_channels_last(op, n):
    kernel, x = images(op, n)
    pooled, indices = max_pool(x, kernel)

    def tangent(grad, indices):
        window = kernel, kernel, [0] * len(kernel), [1] * len(kernel), False
        return jvp(lambda g: op(g, x, *window, channels_last(indices)), (grad,), (grad,))[1]

    return Call(tangent, pooled, indices)
