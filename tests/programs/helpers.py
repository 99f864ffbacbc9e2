"""The loop is always right, so these tests count runs as well as compare values."""

import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import batchrules


class Counted:
    """``fn``, and how often it was called."""

    def __init__(self, fn):
        self.fn, self.calls = fn, 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return self.fn(*args, **kwargs)


def check_runs(fn, *args, runs, in_dims=0, reference=None, **options):
    """``batchrules.vmap`` gives the loop's results and writes, in at most so many ``runs``."""
    ours, theirs = (pytree.tree_map_only(torch.Tensor, _copy, args) for _ in range(2))
    expected = batchrules.loop(reference or fn, in_dims, options.get("out_dims", 0))(*theirs)
    counted = Counted(fn)
    assert_close(batchrules.vmap(counted, in_dims, **options)(*ours), expected, equal_nan=True)
    assert_close(ours, theirs, equal_nan=True)
    assert counted.calls <= runs


def _copy(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def plain_grad(fn, create_graph=False):
    """``torch.func.grad`` by plain autograd, for a first argument that is a tensor or a dict."""

    def gradient(first, *rest):
        leaves, spec = pytree.tree_flatten(first)
        leaves = [x if x.requires_grad else x.detach().requires_grad_() for x in leaves]
        loss = fn(pytree.tree_unflatten(leaves, spec), *rest)
        found = torch.autograd.grad(loss, leaves, create_graph=create_graph, materialize_grads=True)
        return pytree.tree_unflatten(found, spec)

    return gradient


def mixed(count=24, width=3):
    """Rows whose sums have both signs, in no order."""
    signs = torch.where(torch.randperm(count) < count // 3, -1.0, 1.0)
    return (torch.rand(count, width, dtype=torch.float64) + 0.1) * signs[:, None]
