"""Random programs keep their odds, however often they are run again."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Bernoulli, Categorical, Gamma, Normal
from torch.func import grad
from torch.testing import assert_close

import batchrules
from batchrules import vmap
from tests.programs.helpers import Counted, mixed

COUNT = 4000


def different(fn, *args, runs=3):
    counted = Counted(fn)
    result = vmap(counted, randomness="different")(*args)
    assert counted.calls <= runs
    return result


def assert_odds(outcomes, odds):
    assert abs(outcomes.double().mean() - odds) < 4 * (odds * (1 - odds) / outcomes.numel()) ** 0.5


DRAWS = {
    "rand": lambda x: torch.rand(()) < 0.1,
    "rand_like": lambda x: torch.rand_like(x) < 0.1,
    "randint": lambda x: torch.randint(10, ()) == 0,
    "randperm": lambda x: torch.randperm(10)[0] == 0,
    "uniform_": lambda x: torch.empty(()).uniform_() < 0.1,
    "bernoulli_": lambda x: torch.empty(1).bernoulli_(0.1),
    "dropout": lambda x: F.dropout(x + 1, 0.1) == 0,
    "bernoulli": lambda x: Bernoulli(x + 0.1).sample(),
    "categorical": lambda x: Categorical(torch.tensor([0.9, 0.1])).sample(),
    "rsample": lambda x: Normal(x, 1.0).rsample() > 1.2816,
    "gamma": lambda x: Gamma(x + 1, 1.0).sample() > 2.3026,
    "gumbel_softmax": lambda x: F.gumbel_softmax(torch.tensor([0.9, 0.1]).log()).argmax(),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_rare_branch_keeps_its_odds(draw):
    assert_odds(different(lambda x: x + 1 if draw(x) else x, torch.zeros(COUNT), runs=4), 0.1)


def test_a_sequential_draw_keeps_its_odds():
    draw = batchrules.sequential(lambda x: x + torch.empty(()).uniform_())
    assert_odds(different(lambda x: x + 1 if draw(x) < 0.2 else x, torch.zeros(600)), 0.2)


def test_a_slice_keeps_the_draw_that_chose_its_branch():
    def fn(x):
        first = torch.rand(())
        return (first, torch.rand(()), x + 1) if first < 0.3 else (first, torch.rand(()), x)

    first, second, took = different(fn, torch.zeros(COUNT))
    assert_close(took, (first < 0.3).float())
    assert len(second.unique()) > 0.99 * COUNT
    assert_odds(second[took == 1] < 0.3, 0.3)


def test_a_split_on_data_leaves_draws_apart():
    draws = different(lambda x: torch.randn(4) * (1 if x.sum() > 0 else -1), mixed())
    assert len(draws.abs().unique()) == draws.numel()


def test_a_gradient_uses_the_mask_of_its_own_forward():
    def loss(x):
        y = F.dropout(x, 0.5)
        return (y.sum() if y[0] > 0 else -y.sum()), y

    grads, y = different(grad(loss, has_aux=True), torch.ones(64, 5))
    assert_close(grads, torch.where(y[:, :1] > 0, y, -y))


def test_rsample_is_differentiable():
    grads, z = different(
        grad(lambda s: ((z := Normal(0.0, s).rsample()), z), has_aux=True),
        torch.full((COUNT,), 2.0),
    )
    assert_close(grads, z / 2)
    assert abs(z.std() - 2) < 0.1


def test_a_rejection_sampler_keeps_its_distribution():
    def below(x):
        while (draw := torch.rand(())) > 0.6:
            pass
        return draw + x

    draws = vmap(below, randomness="different")(torch.zeros(1000))
    assert draws.max() <= 0.6
    assert_odds(draws < 0.3, 0.5)


def test_the_plain_loop_keeps_the_draws_that_led_to_it():
    def fn(x):
        return x + torch.from_numpy(x.numpy() * 0 + 1) if torch.rand(()) < 0.2 else x

    with pytest.warns(batchrules.LoopWarning):
        assert_odds(vmap(fn, randomness="different")(torch.zeros(1500, 1)), 0.2)


@pytest.mark.parametrize("chunk_size", [None, 10])
def test_the_same_draws_go_to_all_groups(chunk_size):
    def fn(x):
        return torch.rand(2) if x.sum() > 0 else torch.rand(2).clone()

    x = mixed()
    mapped = vmap(fn, randomness="same", chunk_size=chunk_size)
    first, second = mapped(x), mapped(x)
    assert (first == first[0]).all()
    assert (first != second).all()


@pytest.mark.parametrize("before", [lambda x: x, lambda x: x.sum().item(), lambda x: x.numpy()])
def test_by_default_a_draw_is_an_error(before):
    def fn(x):
        before(x)
        return x + torch.rand(())

    with pytest.raises(RuntimeError, match="randomness"):
        vmap(fn)(mixed())


def test_a_seed_gives_the_same_result():
    def attempt():
        torch.manual_seed(5)
        return different(
            lambda x: x.normal_() if torch.rand(()) < 0.5 else x, torch.zeros(40), runs=6
        )

    assert_close(attempt(), attempt())
