"""What ``nn.SyncBatchNorm`` runs in training, on stand-ins and in a group of one process."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.func import vmap
from torch.nn.modules._functions import SyncBatchNorm
from torch.testing import assert_close

import batchrules
from tests.helpers import rand
from tools.batch_norm_stand_ins import synchronized_batch_norm
from tools.harm import with_fallback
from tools.rule_examples.collectives.calls import group_of_one


@pytest.fixture(autouse=True)
def kernels():
    with synchronized_batch_norm(), group_of_one():
        yield


def synchronized(x, weight, bias, mean=None, var=None):
    return SyncBatchNorm.apply(x, weight, bias, mean, var, 1e-5, 0.1, dist.group.WORLD, 1)


def local(x, weight, bias, mean=None, var=None):
    return F.batch_norm(x, mean, var, weight, bias, training=True)


@pytest.mark.parametrize("shape", [(5, 2), (4, 1, 3), (3, 2, 2, 2)], ids=str)
@pytest.mark.parametrize("is_affine", [True, False])
def test_batched_cotangents(shape, is_affine):
    x = rand(*shape)
    x = x.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else x
    vectors = [rand(shape[1]) if is_affine else None for _ in range(2)]
    leaves = [t.requires_grad_() for t in (x, *vectors) if t is not None]
    cotangents = rand(3, *shape)

    def pull_back(function):
        result = function(x, *vectors)
        return lambda cotangent: torch.autograd.grad(result, leaves, cotangent, True)

    expected = batchrules.loop(pull_back(local))(cotangents)
    assert_close(vmap(pull_back(synchronized))(cotangents), expected)


def test_the_forward_runs_as_the_loop_and_updates_its_statistics_once_a_slice():
    xs, weight, bias = rand(3, 5, 2), rand(2), rand(2)
    ours, theirs = ([torch.zeros(2).double(), torch.ones(2).double()] for _ in range(2))
    with with_fallback(), pytest.warns(UserWarning, match="loop"):
        got = batchrules.vmap(lambda x: synchronized(x, weight, bias, *ours))(xs)
    assert_close(got, batchrules.loop(lambda x: local(x, weight, bias, *theirs))(xs))
    assert_close(ours, theirs)
