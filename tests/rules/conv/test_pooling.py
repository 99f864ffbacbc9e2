import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacrev, vmap

from batchrules import check
from tests.helpers import check_refusal, rand


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize(
    ("pool", "unpool", "shape"),
    [(F.max_pool2d, F.max_unpool2d, (1, 2, 4, 4)), (F.max_pool3d, F.max_unpool3d, (1, 2, 2, 4, 4))],
)
class TestChannelsLast:
    def test_jacobian_of_unpooling(self, pool, unpool, shape):
        pooled, indices = pool(rand(*shape), 2, return_indices=True)

        def spread(x):
            return unpool(x, channels_last(indices), 2)

        expected = torch.autograd.functional.jacobian(spread, pooled)
        torch.testing.assert_close(jacrev(spread)(pooled), expected)

    def test_hessian_through_pooling(self, pool, unpool, shape):
        def energy(x):
            return pool(channels_last(x), 2).pow(3).sum()

        x = rand(*shape)
        expected = torch.autograd.functional.hessian(energy, x)
        torch.testing.assert_close(jacrev(jacrev(energy))(x), expected)


@pytest.mark.parametrize("index", [-1, 4])
def test_unpooling_refuses_an_index_outside_its_plane(index):
    indices = torch.tensor([0, index, 0]).view(3, 1, 1, 1)
    check_refusal(lambda x, i: F.max_unpool2d(x, i, 2), rand(3, 1, 1, 1), indices)


def fractional(x, samples=None):
    return F.fractional_max_pool2d(x, 2, output_size=3, _random_samples=samples)


@pytest.mark.parametrize(("randomness", "agree"), [("same", True), ("different", False)])
def test_fractional_pooling_follows_randomness(randomness, agree):
    pooled = vmap(fractional, randomness=randomness)(rand(4, 9, 9).expand(3, -1, -1, -1))
    assert torch.equal(pooled[0], pooled[1]) == agree


def test_fractional_pooling_ignores_spare_samples():
    loss = grad(lambda x, samples: fractional(x, samples).square().sum())
    check(loss, rand(3, 2, 2, 9, 9), rand(3, 3, 2, 2).sigmoid())


@pytest.mark.parametrize(
    ("shape", "samples"), [((2, 1, 9, 9), (1, 1, 2)), ((9, 9), (1, 1, 2)), ((1, 9, 9), (1, 2))]
)
def test_fractional_pooling_refuses_bad_shapes(shape, samples):
    pool = torch.ops.aten.fractional_max_pool2d
    check_refusal(lambda x, s: pool(x, [2, 2], [3, 3], s), rand(3, *shape), rand(3, *samples))
