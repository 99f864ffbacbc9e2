"""Rules run while ``torch.compile`` traces, on fake tensors of symbolic sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, vmap

import batchrules
from batchrules import Batched
from tests.helpers import coords, rand, registered


def warp(theta, image):
    grid = F.affine_grid(theta, [2, 1, 4, 5], align_corners=False)
    return F.grid_sample(image, grid, align_corners=False).sin().sum()


def sample(image, grid):
    return F.grid_sample(image, grid, align_corners=True).sin().sum()


def distances(p):
    return lambda x1, x2: torch.cdist(x1, x2, p).sin().sum()


# A loss, which arguments get a gradient, and the shapes of a batched and of a shared argument.
LOSSES = {
    "affine_grid": (warp, 0, (2, 2, 3), (2, 3, 6, 7)),
    "shared_grid": (sample, 0, (2, 3, 6, 7), (2, 4, 5, 2)),
    "volume": (sample, (0, 1), (1, 2, 3, 4, 6), (1, 2, 3, 4, 3)),
    "cdist": (distances(1), (0, 1), (4, 3), (6, 3)),
    "cdist_matmul": (distances(2), 0, (4, 3), (30, 3)),
    "pdist": (lambda x, w: F.pdist(x * w).sin().sum(), 0, (4, 3), (3,)),
    "cumsum": (lambda x, w: (x * w).cumsum_(-1).sin().sum(), 0, (4, 3), (3,)),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", LOSSES)
def test_one_graph_serves_all_batch_sizes(name):
    loss, argnums, batched, shared = LOSSES[name]
    counter = CompileCounterWithBackend("aot_eager")
    gradient = grad(loss, argnums)
    compiled = torch.compile(
        vmap(gradient, (0, None)), backend=counter, fullgraph=True, dynamic=True
    )
    for size in (9, 11, 40):
        args = coords(size, *batched), coords(*shared)
        torch.testing.assert_close(compiled(*args), batchrules.loop(gradient, (0, None))(*args))
    assert counter.frame_count == 1


def scaling_by(factor):
    return lambda x: Batched(x.value * factor, x.dim)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_no_cache_serves_a_stale_rule(backend):
    compiled = torch.compile(vmap(lambda x: x.neg()), backend=backend, fullgraph=True)
    x = rand(3, 2)
    torch.testing.assert_close(compiled(x), -x)
    with registered(batchrules.rule("neg"), scaling_by(2)):
        torch.testing.assert_close(compiled(x), 2 * x)
    torch.testing.assert_close(compiled(x), -x)


def test_rules_still_run_after_a_graph_break():
    def loss(x1, x2):
        torch._dynamo.graph_break()
        return torch.cdist(x1, x2, 1).sin().sum()

    args = rand(3, 4, 2), rand(3, 5, 2)
    compiled = torch.compile(vmap(grad(loss)), backend="aot_eager")
    torch.testing.assert_close(compiled(*args), batchrules.loop(grad(loss))(*args))
