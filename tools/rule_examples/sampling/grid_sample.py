import functools

import torch
import torch.nn.functional as F

from batchrules.authoring import aten
from tools.rule_examples import Call, coords, example, rand
from tools.stand_ins import stand_ins

CUDNN_OPTIONS = (0, 0, True)


def require_cudnn_limits(*tensors):
    if tensors[0].size(1) > 1024:
        raise RuntimeError("cuDNN's sampler takes at most 1024 channels")
    if tensors[0].size(0) > 65535:
        raise RuntimeError("cuDNN's sampler takes at most 65535 images")
    for tensor in tensors:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        if max(tensor.numel(), sum((size - 1) * stride for size, stride in steps)) >= 2**31 - 1:
            raise RuntimeError("cuDNN's sampler needs 32-bit indices")


def cudnn_forward(image, grid):
    require_cudnn_limits(image, grid)
    return aten.grid_sampler_2d(image, grid, *CUDNN_OPTIONS)


def cudnn_backward(image, grid, grad):
    require_cudnn_limits(image, grid, grad)
    return aten.grid_sampler_2d_backward(grad, image, grid, *CUDNN_OPTIONS, [True, True])


cudnn_sampler = functools.partial(
    stand_ins, cudnn_grid_sampler=cudnn_forward, cudnn_grid_sampler_backward=cudnn_backward
)


def operands(op, n):
    """A cotangent, images and grids."""
    pixels, points = (
        ((2, n // 2, n // 2), (n // 4, n // 4, 3))
        if "3d" in op.name()
        else ((n // 2, n), (n // 4 + 1, n - 1))
    )
    return rand(2, 2, *points), rand(2, 2, *pixels), coords(2, *points, len(points))


@example(aten.grid_sampler_2d, aten.grid_sampler_3d, aten._grid_sampler_2d_cpu_fallback)
def forward(op, n):
    _, image, grid = (x.float() for x in operands(op, n))
    return Call(op, image, grid, 0, 1, False)


@example(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def backward(op, n):
    return Call(op, *operands(op, n), 0, 1, False, [True, True])


@example(aten._grid_sampler_2d_cpu_fallback_backward)
def fallback_backward(op, n):
    return Call(op, *(x.float() for x in operands(op, n)), 0, 1, False)


@example(aten.cudnn_grid_sampler, context=cudnn_sampler)
def cudnn(op, n):
    return Call(op, *operands(op, n)[1:])


@example(aten.cudnn_grid_sampler_backward, context=cudnn_sampler)
def cudnn_gradients(op, n):
    grad, image, grid = operands(op, n)
    return Call(op, image, grid, grad)


@example(aten.grid_sampler)
def gradient_of_the_grid(op, n):
    def loss(grid, image):
        return F.grid_sample(image, grid, align_corners=True).square().sum()

    _, image, grid = operands(op, n)
    return Call(torch.func.grad(loss), grid, image)
