import pytest
import torch
from torch.func import vmap

from batchrules import check
from tests.helpers import rand


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_points_on_the_edges_go_where_the_kernel_puts_them(dtype):
    points = torch.randint(11, (3, 200, 2)).to(dtype) / 10
    check(lambda x: torch.histogramdd(x, [10, 5]), points, rtol=0, atol=0)


def test_a_slice_without_a_finite_range_raises():
    points = rand(3, 5, 2)
    points[1, 0, 0] = torch.inf
    with pytest.raises(RuntimeError, match="not finite"):
        vmap(lambda x: torch.histogramdd(x, 2))(points)


def test_points_without_coordinates():
    check(lambda x: torch.histogramdd(x, [])[0], torch.zeros(2, 3, 0))
