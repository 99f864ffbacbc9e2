import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp
from torch.testing import assert_close

from batchrules.testing import check_derivatives
from tests.helpers import rand
from tests.rules.derivative_checks import (
    check_against_eager,
    check_late_transforms,
    check_stays_fused,
)

MEAN, VARIANCE = torch.zeros(4).double(), torch.full((4,), 2.0).double()
NORMS = {
    "layer": lambda x, *affine: F.layer_norm(x, (4,), *affine, eps=0.1),
    "batch": lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True, eps=0.1),
    "batch in eval mode": lambda x, *affine: F.batch_norm(x, MEAN, VARIANCE, *affine),
    "instance": lambda x, *affine: F.instance_norm(x, None, None, *affine, eps=0.1),
    "group": lambda x, *affine: F.group_norm(x, 2, *affine),
}


@pytest.mark.parametrize("check", [check_derivatives, check_against_eager, check_late_transforms])
@pytest.mark.parametrize("name", NORMS)
def test_every_derivative(name, check):
    check(NORMS[name], rand(2, 4, 4), rand(4), rand(4))


def test_layer_norm_over_all_dims_without_parameters():
    check_derivatives(F.layer_norm, rand(2, 3), (2, 3))


@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
def test_running_statistics_are_updated_once(norm):
    def loss(x):
        statistics = x.new_zeros(4), x.new_ones(4)
        return norm(x, *statistics, None, None, True).sin().sum(), statistics

    x = rand(2, 4, 3)
    slope = grad(lambda x: jvp(loss, (x,), (x,), has_aux=True)[1:], has_aux=True)
    assert_close(slope(x)[1], loss(x)[1])


def test_half_precision_keeps_its_dtype():
    x, weight = torch.randn(2, 4).bfloat16(), torch.randn(4)
    first = torch.func.vjp(lambda x: jvp(lambda x: NORMS["layer"](x, weight), (x,), (x,)), x)[0]
    assert [t.dtype for t in first] == [x.dtype] * 2


def test_one_reverse_pass_keeps_the_fused_kernels():
    check_stays_fused(NORMS["layer"], rand(2, 4), kernels="layer_norm", formula_op="rsqrt")
