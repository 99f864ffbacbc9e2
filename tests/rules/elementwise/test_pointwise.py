import pytest
import torch
from torch.func import grad, vmap

from batchrules import check
from tests.helpers import check_refusal, rand


def test_the_imaginary_part_of_a_conjugate_is_a_view():
    z = rand(3, 2, dtype=torch.complex128)
    check(lambda z: z.conj().imag.add_(1).resolve_neg(), z)


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
def test_isclose_refuses_a_scalar_of_another_dtype(in_dims):
    x, y = torch.ones(2, 2), rand() if in_dims[1] is None else rand(2)
    check_refusal(torch.isclose, x, y, in_dims=in_dims)


@pytest.mark.parametrize("in_dims", [(0, None), (None, 0)])
@pytest.mark.parametrize("compare", [torch.isclose, torch.allclose])
def test_nans_are_close_whichever_operand_is_shared(compare, in_dims):
    row = torch.tensor([1, torch.nan])
    args = [row if dim is None else row.repeat(3, 1) for dim in in_dims]
    check(lambda a, b: torch.as_tensor(compare(a, b, equal_nan=True)), *args, in_dims=in_dims)


def test_a_gamma_sample_grows_with_its_concentration():
    def draw(a):
        return torch.distributions.Gamma(a, torch.ones_like(a)).rsample().sum()

    slopes = vmap(grad(draw), randomness="different")(rand(4, 3).exp())
    assert slopes.shape == (4, 3)
    assert (slopes > 0).all()
