import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example

RANGE = -8, 7


def parameters(count, dtype=torch.int32):
    """Scales and zero points, for which some of the values are clamped."""
    return 0.1 + torch.rand(count) / 10, (torch.arange(count) % 3 + 1.75).to(dtype)


@example(aten.fake_quantize_per_tensor_affine.default)
@example(aten.fake_quantize_per_tensor_affine_cachemask)
def numbers(op, n):
    return Call(op, torch.randn(n, n), 0.1, 2, *RANGE)


@example(aten.fake_quantize_per_tensor_affine.tensor_qparams)
def tensors(op, n):
    return Call(op, torch.randn(n, n), *parameters(1), *RANGE)


@example(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams)
def switched(op, n):
    return Call(op, torch.randn(n, n), *parameters(1), torch.tensor([1]), *RANGE)


@example(aten.fake_quantize_per_channel_affine, aten.fake_quantize_per_channel_affine_cachemask)
def by_column(op, n):
    return Call(op, torch.randn(n, n), *parameters(n), 1, *RANGE)


@example(aten.fake_quantize_per_tensor_affine_cachemask_backward)
@example(aten.fake_quantize_per_channel_affine_cachemask_backward)
def masked(op, n):
    return Call(op, torch.randn(n, n), torch.randn(n, n) > 0)


@example(aten._fake_quantize_learnable_per_tensor_affine)
def learnable(op, n):
    return Call(op, torch.randn(n, n), *parameters(1, torch.float32), *RANGE, 0.5)


@example(aten._fake_quantize_learnable_per_channel_affine)
def learnable_by_column(op, n):
    return Call(op, torch.randn(n, n), *parameters(n, torch.float32), 1, *RANGE, 0.5)


@example(aten._fake_quantize_learnable_per_tensor_affine_backward)
def gradients(op, n):
    return Call(op, torch.randn(n, n), *learnable(op, n).args)


@example(aten._fake_quantize_learnable_per_channel_affine_backward)
def gradients_by_column(op, n):
    return Call(op, torch.randn(n, n), *learnable_by_column(op, n).args)


@example(aten.fused_moving_avg_obs_fake_quant, aten._fused_moving_avg_obs_fq_helper)
def observing(op, n):
    on = torch.tensor([1])

    def observe(x, *state):
        return op(x, on, on, *state, 0.1, *RANGE, 0, True)

    return Call(observe, torch.randn(n, n), -torch.ones(n), torch.ones(n), *parameters(n))


@example(aten.fused_moving_avg_obs_fake_quant)
def calibrated(op, n):
    off, on, state = torch.tensor([0]), torch.tensor([1]), (-torch.ones(1), torch.ones(1))
    state += parameters(1)
    return Call(lambda x: op(x, off, on, *state, 0.1, *RANGE, -1), torch.randn(n, n))
