import pytest
import torch

from batchrules import check
from batchrules.testing import check_derivatives
from tests.helpers import check_refusal, rand


@pytest.mark.parametrize(("shape", "dims"), [((), []), ((), [0]), ((2, 3), []), ((2, 3), [-2])])
@pytest.mark.parametrize("keepdim", [False, True])
def test_dims_are_those_of_a_slice(shape, dims, keepdim):
    x = rand(3, *shape)
    check(lambda x: torch.hash_tensor(x, dims, keepdim=keepdim).long(), x)
    check(lambda x: torch.ops.aten.norm(x, 3, dims, keepdim, dtype=torch.float64), x)


@pytest.mark.parametrize("renorm", [torch.Tensor.renorm, torch.Tensor.renorm_])
class TestRenorm:
    def test_derivatives(self, renorm):
        x = torch.tensor([[3.0, 0.1], [1.0, -0.2]])  # Only the first column is too long.
        check_derivatives(lambda x: renorm(x.clone(), 2, 1, 1), x)

    @pytest.mark.parametrize("p", [0.5, 1, torch.inf])
    def test_zero_and_non_finite_rows(self, renorm, p):
        x = rand(3, 4, 2)
        x[0, 0], x[1, 1, 0], x[2, 2, 0] = 0, torch.nan, torch.inf
        check(lambda x: renorm(x, p, 0, 0.5), x)

    @pytest.mark.parametrize(
        ("shape", "args"),
        [((3,), (2, 0, 1)), ((3, 3), (0, 0, 1)), ((3, 3), (2, 0, -1)), ((3, 3), (2, -3, 1))],
    )
    def test_refusals(self, renorm, shape, args):
        check_refusal(lambda x: renorm(x, *args), rand(2, *shape))
