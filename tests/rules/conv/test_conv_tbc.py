import pytest
import torch

from batchrules.authoring import aten
from batchrules.testing import check_rule
from tests.helpers import rand


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 2), (1, 3)])
@pytest.mark.parametrize("padding", [-1, 0, 1, 2, 5])
def test_backward_with_any_padding(padding, inputs, outputs):
    x, weight, bias = rand(6, 2, inputs), rand(3, inputs, outputs), rand(outputs)
    cotangent = rand(*torch.conv_tbc(x, weight, bias, padding).shape)
    check_rule(aten.conv_tbc_backward.default, cotangent, x, weight, bias, padding)


@pytest.mark.parametrize(("inputs", "outputs"), [(7, 2), (1, 3)])
@pytest.mark.parametrize("padding", [-1, 0, 1, 2, 5])
def test_forward_with_any_padding(padding, inputs, outputs):
    x, weight, bias = rand(6, 2, inputs), rand(3, inputs, outputs), rand(outputs)
    check_rule(aten.conv_tbc.default, x, weight, bias, padding)
