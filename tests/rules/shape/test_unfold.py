import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad

from batchrules import check
from batchrules.testing import check_derivatives
from tests.helpers import rand


def gradient(dim, size, step):
    return grad(lambda x: x.unfold(dim, size, step).sin().cumsum(-1).sum())


@given(
    dim=st.integers(-2, 1),
    size=st.sampled_from([0, 1, 3, 8, 9, 33, 40]),
    step=st.sampled_from([1, 2, 3, 16, 17, 50]),
    spare=st.integers(0, 40),
)
def test_any_windows(dim, size, step, spare):
    shape = [2, 2]
    shape[dim] = size + spare
    check(gradient(dim, size, step), rand(*shape, 3), in_dims=2)


@pytest.mark.parametrize("size", [0, 1])
def test_a_scalar(size):
    check(gradient(0, size, 1), rand(3))


def test_layers_can_be_differentiated():
    check_derivatives(gradient(0, 3, 2), rand(8))


def test_layers_can_be_functionalized():
    x = rand(3, 8)
    mapped = torch.func.vmap(gradient(0, 3, 2))
    torch.testing.assert_close(torch.func.functionalize(mapped)(x), mapped(x))
