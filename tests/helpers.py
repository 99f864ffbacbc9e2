"""Small tools that tests in several files share."""

import contextlib

import pytest
import torch

from batchrules import loop
from tools.rule_examples import coords, rand
from tools.served import served
from tools.stand_ins import stand_ins

__all__ = [
    "HAS_3D_BICUBIC",
    "check_refusal",
    "coords",
    "needs_cuda",
    "plain_grad",
    "rand",
    "registered",
    "served",
    "stand_ins",
]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def _has_3d_bicubic():
    try:
        torch.grid_sampler_3d(torch.ones(1, 1, 1, 1, 1), torch.ones(1, 1, 1, 1, 3), 2, 0, False)
    except RuntimeError:
        return False
    return True


HAS_3D_BICUBIC = _has_3d_bicubic()


@contextlib.contextmanager
def registered(decorator, function):
    registration = decorator(function)
    try:
        yield registration
    finally:
        registration.remove()


def flat_view(tensor):
    """Raises unless the slices are dense in memory, as users' ``view`` calls assume."""
    return tensor.view(tensor.numel())


def plain_grad(loss, argnums=(0,)):
    """``torch.func.grad`` in plain autograd, which no rule or rewrite can reach."""

    def gradients(*args):
        leaves = [x.detach().requires_grad_(i in argnums) for i, x in enumerate(args)]
        return torch.autograd.grad(loss(*leaves), [leaves[i] for i in argnums])

    return gradients


def check_refusal(fn, *args, in_dims=0):
    """The loop raises, and vmap raises the same type of error, though not for want of a rule."""
    with pytest.raises((RuntimeError, ValueError, IndexError)) as in_loop:
        loop(fn, in_dims)(*args)
    with pytest.raises(in_loop.type) as in_vmap:
        torch.func.vmap(fn, in_dims)(*args)
    assert "fallback" not in str(in_vmap.value)
