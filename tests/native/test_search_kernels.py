"""The search among few edges equals ATen's, on every build that has it."""

import math

import pytest
import torch
from torch.func import vmap
from torch.testing import assert_close

import batchrules
from batchrules import native
from tests.native.helpers import every_dtype, kernels_run, on_more_threads, relaid, seeded

pytestmark = [pytest.mark.usefixtures("every_build"), every_dtype]

OPTIONS = [{}, {"right": True}, {"side": "right"}, {"side": "left", "out_int32": True}]


def test_ties_infinities_and_nan(dtype):
    pool = torch.tensor([-math.inf, -1, -0.0, 0, 0.5, 2, math.inf, math.nan], dtype=dtype)
    for rng in seeded(40):
        edges = pool[torch.randint(7, (3, rng.choice([1, 2, 9, 64])))].sort().values
        x = pool[torch.randint(8, (3, *rng.choice([(), (1,), (17,), (3, 16), (4099,)])))]
        in_dims, options = rng.choice([(0, 0), (0, None), (None, 0)]), rng.choice(OPTIONS)
        args = [t if dim == 0 else t[0] for t, dim in zip((edges, x), in_dims, strict=True)]
        with kernels_run() as names:
            actual = vmap(torch.searchsorted, in_dims)(*(relaid(t, rng) for t in args), **options)
        assert ("searchsorted" in names) == bool(
            native.lanes() and edges.size(1) <= 8 * x[0].numel()
        )
        assert_close(actual, batchrules.loop(torch.searchsorted, in_dims)(*args, **options))


@pytest.mark.parametrize("stray", [-9, math.nan])
def test_edges_out_of_order_give_what_the_loop_gives(stray, dtype):
    edges, x = torch.randn(3, 7, dtype=dtype).sort().values, torch.randn(3, 20, dtype=dtype)
    edges[1, 4] = stray
    assert_close(vmap(torch.searchsorted)(edges, x), batchrules.loop(torch.searchsorted)(edges, x))


def test_results_do_not_depend_on_the_threads(dtype):
    edges, x = torch.randn(3, 7, dtype=dtype).sort().values, torch.randn(3, 50_001, dtype=dtype)
    on_more_threads(lambda: vmap(torch.searchsorted)(edges, x))
