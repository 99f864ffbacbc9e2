"""Modules that update their own state as they run."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, stack_module_state
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import batchrules
from batchrules import vmap
from tests.helpers import rand
from tests.programs.helpers import Counted, plain_grad


class Twice(nn.Module):
    """One norm for two calls, and a branch between them."""

    def __init__(self):
        super().__init__()
        self.norm, self.other = nn.BatchNorm1d(3), nn.BatchNorm1d(3, momentum=0.5)

    def forward(self, x):
        y = self.norm(x)
        return self.norm(y.sin()) if x.mean() > 0 else self.other(y * 2)


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(5))
        self.register_buffer("mean", torch.zeros(5))

    def forward(self, x):
        with torch.no_grad():
            self.mean.mul_(0.9).add_(x.mean((0, 1)), alpha=0.1)
        return (x - self.mean) * self.scale


MODULES = {
    "batch_norm": lambda: nn.Sequential(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4)),
    "cumulative": lambda: nn.BatchNorm1d(3, momentum=None),
    "without_statistics": lambda: nn.BatchNorm1d(3, track_running_stats=False),
    "instance_norm": lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
    "sync_batch_norm": lambda: nn.SyncBatchNorm(3),
    "twice": Twice,
    "average": Average,
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(5, 4)),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(nn.Conv1d(3, 4, 2)),
}


def twins(name):
    found = []
    for _ in range(2):
        torch.manual_seed(1)
        found.append(MODULES[name]().double())
    return found


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("chunk_size", [None, 20])
def test_per_sample_gradients_and_the_final_state(name, chunk_size):
    def loss_of(model):
        return lambda weights, x: functional_call(model, weights, x).sin().sum()

    ours, theirs = twins(name)
    weights, x = {k: w.detach() for k, w in ours.named_parameters()}, rand(40, 2, 3, 5)
    counted = Counted(grad(loss_of(ours)))
    mapped = vmap(counted, (None, 0), chunk_size=chunk_size)
    for _ in range(2):
        counted.calls = 0
        expected = batchrules.loop(plain_grad(loss_of(theirs)), (None, 0))(weights, x)
        assert_close(mapped(weights, x), expected)
        assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))
        assert counted.calls <= 8


@pytest.mark.parametrize("name", MODULES)
def test_a_backward_pass_after_the_vmap(name):
    ours, theirs = twins(name)
    x = rand(24, 2, 3, 5)
    vmap(ours)(x).sin().sum().backward()
    for sample in x:
        theirs(sample).sin().sum().backward()
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close([w.grad for w in ours.parameters()], [w.grad for w in theirs.parameters()])


def test_buffers_that_are_passed_to_functional_call():
    ours, theirs = twins("batch_norm")
    untouched = copy.deepcopy(ours.state_dict())
    buffers, x = {k: b.clone() for k, b in ours.named_buffers()}, rand(8, 2, 3, 5)
    vmap(lambda buffers, x: functional_call(ours, buffers, x), (None, 0))(buffers, x)
    batchrules.loop(theirs)(x)
    assert_close(buffers, dict(theirs.named_buffers()))
    assert_close(ours.state_dict(), untouched)


def test_an_ensemble_keeps_each_members_statistics():
    members = [Twice().double() for _ in range(12)]
    state, x = stack_module_state(members), rand(12, 2, 3, 5)
    found = vmap(lambda state, x: functional_call(members[0], state, x))(state, x)
    assert_close(found, torch.stack([member(row) for member, row in zip(members, x, strict=True)]))
    assert_close(state[1], stack_module_state(members)[1])


def test_nested_vmaps_update_in_the_loops_order():
    ours, theirs = twins("batch_norm")
    x = rand(3, 4, 2, 3, 5)
    assert_close(vmap(vmap(ours))(x), batchrules.loop(batchrules.loop(theirs))(x))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_statistics_that_are_read_after_their_update():
    def normalize_twice(norm):
        return lambda x: norm(x) + norm.running_mean[:, None]

    ours, theirs = nn.BatchNorm1d(3).double(), nn.BatchNorm1d(3).double()
    x = rand(24, 2, 3, 5)
    assert_close(vmap(normalize_twice(ours))(x), batchrules.loop(normalize_twice(theirs))(x))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_buffer_that_is_replaced_ends_as_the_loop_leaves_it():
    class Replacing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(3))

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.detach()
            return x - self.mean

    ours, theirs, x = Replacing(), Replacing(), rand(8, 3)
    with pytest.warns(batchrules.LoopWarning, match="mean"):
        assert_close(vmap(ours)(x), batchrules.loop(theirs)(x))
    assert_close(ours.mean, theirs.mean)


def test_state_that_is_swapped_through_data_loops_under_grad_too():
    def loss_with(mean):
        def loss(x):
            mean.data = 0.9 * mean.data + 0.1 * x.data
            return (x - mean).square().sum()

        return loss

    ours, theirs, x = rand(3) * 0, rand(3) * 0, rand(8, 3)
    with pytest.warns(batchrules.LoopWarning, match="data"):
        found = vmap(grad(loss_with(ours)))(x)
    assert_close(found, batchrules.loop(plain_grad(loss_with(theirs)))(x))
    assert_close(ours, theirs)
