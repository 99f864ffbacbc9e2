"""The rules in long-lived, threaded and multi-process programs."""

import concurrent.futures
import gc
import multiprocessing
import sys
import threading

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

import batchrules
from batchrules._torch import dispatcher
from batchrules.core import dispatch, registry
from tests.user_ops import dispatcher_state


def sample_job(x):
    """Meets a rule that PyTorch lacks, one that it has wrong, and a rewrite."""
    distances = grad(lambda x: torch.cdist(x, x.flip(1) + 1).sum())(x)
    return distances.clone().cumsum_(1), torch.func.jacrev(torch.cdist)(x, x + 2)


def batch(seed):
    return torch.randn(3, 4, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def expected_for(seed):
    def plain(x):
        jacobian = torch.autograd.functional.jacobian
        distances = jacobian(lambda x: torch.cdist(x, x.flip(1) + 1).sum(), x)
        return distances.cumsum(1), jacobian(lambda y: torch.cdist(y, x + 2), x)

    return batchrules.loop(plain)(batch(seed))


def work(seed):
    with batchrules.strict():
        return dispatch.is_installed(), [x.tolist() for x in vmap(sample_job)(batch(seed))]


@pytest.mark.stock
def test_a_thousand_cycles_leak_nothing():
    """Each cycle has a few rules and rewrites; all of them would take a minute."""
    others = set(registry.families()) - {"distance"}

    def held_after(cycles):
        for _ in range(cycles):
            batchrules.install(exclude=others)
            batchrules.uninstall()
        dispatcher._retired.clear()  # Bounded, and kept on purpose.
        gc.collect()
        return len(gc.get_objects()), sys.getallocatedblocks()

    batchrules.install()
    names = [entry.op.name() for entry in dispatch.active_entries()]
    batchrules.uninstall()
    state, before = dispatcher_state(names), held_after(10)
    after = held_after(1000)
    assert after[0] - before[0] < 200
    assert after[1] - before[1] < 1000
    batchrules.install()
    batchrules.uninstall()
    assert dispatcher_state(names) == state


def test_vmap_in_four_threads_stays_right():
    start = threading.Barrier(4)

    def repeat(seed):
        start.wait()
        return [vmap(sample_job)(batch(seed)) for _ in range(15)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # So that threads take turns in the midst of rules.
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            results = list(pool.map(repeat, range(4)))
    finally:
        sys.setswitchinterval(interval)
    for seed, repeats in enumerate(results):
        assert_close(repeats, [expected_for(seed)] * 15)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers(method):
    """A forked worker inherits the rules. A spawned one installs them itself."""
    initializer = batchrules.install if method == "spawn" else None
    with multiprocessing.get_context(method).Pool(1, initializer) as pool:
        is_installed, results = pool.apply_async(work, (0,)).get(timeout=300)
    assert is_installed
    assert_close([torch.tensor(x, dtype=torch.float64) for x in results], expected_for(0))
