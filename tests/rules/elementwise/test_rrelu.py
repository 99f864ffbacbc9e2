import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from batchrules import check
from tests.helpers import rand


def train(x, **kwargs):
    return F.rrelu(x, 0.1, 0.3, training=True, **kwargs)


def test_training_raises_unless_randomness_is_chosen():
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(train)(rand(3, 4))


def test_evaluation_needs_no_randomness():
    check(torch.nn.RReLU().eval(), rand(3, 4))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("randomness", "distinct_rows"), [("same", 1), ("different", 3)])
def test_slopes_follow_randomness(randomness, distinct_rows, inplace):
    xs = -torch.ones(3, 4000, dtype=torch.float64)
    slopes = -vmap(lambda x: train(x, inplace=inplace), randomness=randomness)(xs)
    assert len(slopes.unique(dim=0)) == distinct_rows
    assert 0.1 <= slopes.min() < 0.101 and 0.299 < slopes.max() <= 0.3
    assert slopes.mean().item() == pytest.approx(0.2, abs=0.005)
    assert torch.equal(xs, -slopes) == inplace


def test_a_shared_input_gets_different_slopes():
    ys = vmap(lambda _: train(-torch.ones(5)), randomness="different")(torch.ones(3))
    assert len(ys.unique(dim=0)) == 3


def test_gradient_is_the_slope_that_was_drawn():
    def total(x):
        y = train(x)
        return y.sum(), y

    xs = rand(3, 50)
    gradients, ys = vmap(grad(total, has_aux=True), randomness="different")(xs)
    torch.testing.assert_close(gradients * xs, ys)
    assert torch.equal(ys[xs > 0], xs[xs > 0])


def test_noise_receives_the_slopes():
    def with_noise(x, noise):
        return torch.ops.aten.rrelu_with_noise(x, noise, training=True)

    xs, noise = rand(3, 5), rand(3, 5)
    torch.testing.assert_close(vmap(with_noise, randomness="different")(xs, noise), xs * noise)


def test_generator_decides_the_slopes():
    def draw(x):
        return torch.rrelu(x, training=True, generator=torch.Generator().manual_seed(1))

    mapped = vmap(draw, randomness="different")
    assert torch.equal(mapped(-torch.ones(3, 4)), mapped(-torch.ones(3, 4)))
