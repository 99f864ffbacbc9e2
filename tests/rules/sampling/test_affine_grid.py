import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacrev, vmap

import batchrules
from batchrules.testing import check_rule
from tests.helpers import flat_view, needs_cuda, rand

aten = torch.ops.aten


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("size", [(2, 1, 4, 5), (1, 3, 1, 2), (2, 1, 3, 2, 4)], ids=str)
@pytest.mark.parametrize("align_corners", [False, True])
def test_grid_and_its_gradient(size, align_corners):
    def grid(theta):
        return flat_view(F.affine_grid(theta, size, align_corners))

    theta = rand(size[0], len(size) - 2, len(size) - 1)
    check_rule(grid, theta)
    check_rule(grad(lambda theta: grid(theta).sin().sum()), theta)
    torch.testing.assert_close(jacrev(grid)(theta), torch.autograd.functional.jacobian(grid, theta))


def test_autocast_gives_the_dtype_of_the_loop():
    with torch.autocast("cpu"):
        check_rule(lambda theta: F.affine_grid(theta, (1, 1, 2, 2), True), torch.randn(1, 2, 3))


@pytest.mark.parametrize(
    ("op", "shape", "size"),
    [
        (aten.affine_grid_generator, (2, 2, 3), [3, 1, 4, 4]),
        (aten.affine_grid_generator, (2, 2, 3), [2, 1, 4]),
        (aten.affine_grid_generator_backward, (2, 4, 3, 2), [2, 1, 3, 4]),
    ],
)
def test_sizes_that_eager_refuses(op, shape, size):
    for mapping in (batchrules.loop, vmap):
        with pytest.raises(RuntimeError):
            mapping(lambda x: op(x, size, False))(rand(3, *shape))


@needs_cuda
def test_cudnn_on_a_gpu():
    check_rule(aten.cudnn_affine_grid_generator, rand(2, 2, 3).cuda(), 2, 1, 4, 5)
    check_rule(aten.cudnn_affine_grid_generator_backward, rand(2, 4, 5, 2).cuda(), 2, 1, 4, 5)


def test_a_call_under_autocast_leaves_its_dtype_to_no_other():
    def grid(theta):
        return F.affine_grid(theta, [1, 1, 5, 11], align_corners=False)

    thetas = torch.randn(2, 1, 2, 3)
    for is_on in (True, False, True):
        with torch.autocast(thetas.device.type, enabled=is_on):
            assert vmap(grid)(thetas).dtype == grid(thetas[0]).dtype
