import pytest
import torch
from torch.ao.quantization import (
    FusedMovingAvgObsFakeQuantize,
    MovingAveragePerChannelMinMaxObserver,
)
from torch.func import functional_call, grad, stack_module_state, vmap

from batchrules import check, loop
from tests.helpers import check_refusal

RANGE = -8, 7
SCALES = torch.tensor([0.1, 0.25, 0.5])


def per_tensor(x, scale, zero_point):
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, *RANGE)


def learnable(x, scale, zero_point):
    return torch._fake_quantize_learnable_per_tensor_affine(x, scale, zero_point, *RANGE, 0.5)


def learnable_by_row(x, scale, zero_point):
    return torch._fake_quantize_learnable_per_channel_affine(x, scale, zero_point, 0, *RANGE, 0.5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("quantize", "kind"), [(per_tensor, torch.int32), (learnable, torch.float32)]
)
def test_each_slice_has_the_exact_values_of_its_own_grid(dtype, quantize, kind):
    ties = torch.arange(-12, 12) / 8
    x = torch.cat([torch.randn(50), ties, torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])])
    zero_points = torch.tensor([[0], [3], [-20]], dtype=kind)
    args = x.to(dtype), SCALES[:, None], zero_points
    check(quantize, *args, in_dims=(None, 0, 0), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("quantize", "count", "argnums"),
    [(per_tensor, 1, (0,)), (learnable, 1, (0, 1, 2)), (learnable_by_row, 2, (0, 1, 2))],
)
@pytest.mark.parametrize("dim", [0, None])
def test_gradients_inside_and_outside_vmap(quantize, count, argnums, dim):
    scales, zero_points = SCALES[:, None].repeat(1, count), torch.tensor([[-2.7], [0.5], [2.5]])
    parameters = scales, zero_points.repeat(1, count)
    args = 2 * torch.randn(3, 2, 9), *(p if dim == 0 else p[0] for p in parameters)
    in_dims = 0, dim, dim

    def gradients(fn):
        return grad(lambda *args: fn(*args).sin().sum(), argnums)

    check(gradients(quantize), *args, in_dims=in_dims)
    expected = gradients(loop(quantize, in_dims))(*args)
    torch.testing.assert_close(gradients(vmap(quantize, in_dims))(*args), expected)


@pytest.mark.parametrize(("axis", "zero_point"), [(-1, 0), (2, 0), (0, 9)])
def test_per_channel_refusals(axis, zero_point):
    def quantize(x, zero_points):
        return torch.fake_quantize_per_channel_affine(x, SCALES, zero_points, axis, *RANGE)

    zero_points = torch.tensor([[0, 0, 0], [0, zero_point, 0]], dtype=torch.int32)
    check_refusal(quantize, torch.randn(2, 3, 3), zero_points)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"observer": MovingAveragePerChannelMinMaxObserver}])
class TestObserver:
    def calibrated(self, options):
        module = FusedMovingAvgObsFakeQuantize(**options)
        module(torch.randn(4, 5))
        return module

    def test_stacked_modules_observe_apart(self, options):
        modules = [self.calibrated(options) for _ in range(3)]
        buffers = stack_module_state(modules)[1]
        check(lambda b, x: functional_call(modules[0], b, x), buffers, torch.randn(3, 4, 5))

    @pytest.mark.parametrize("quantizes", [True, False])
    def test_a_module_that_does_not_observe_can_be_shared(self, options, quantizes):
        module = self.calibrated(options)
        module.disable_observer()
        module.enable_fake_quant(quantizes)
        check(module, torch.randn(3, 4, 5))
        gradient = grad(lambda x, buffers: functional_call(module, buffers, x).square().sum())
        check(gradient, torch.randn(3, 4, 5), dict(module.named_buffers()), in_dims=(0, None))

    def test_a_module_that_observes_cannot(self, options):
        with pytest.raises(RuntimeError, match="cannot write in place into 'running_min'"):
            vmap(self.calibrated(options))(torch.randn(3, 4, 5))
