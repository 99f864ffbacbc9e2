import torch

from batchrules.authoring import aten
from tools.rule_examples import coords, example, rand
from tools.rule_examples.differentiated import derivative
from tools.rule_examples.sampling.grid_sample import cudnn_sampler


def sampling(n, axes, dtype=torch.float64):
    sizes = (n // 2, n // 4 + 1, 2)[:axes]
    return rand(1, 2, *sizes, dtype=dtype), coords(1, *sizes, axes, dtype=dtype)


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
