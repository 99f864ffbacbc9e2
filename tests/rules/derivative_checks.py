"""The checks that every op with a formula for its higher derivatives must pass."""

import collections

import torch
from torch.func import grad, jacrev, jvp, vjp, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from batchrules.testing import check_derivatives


def gradient(fn, count):
    return grad(lambda *args: fn(*args).sin().sum(), tuple(range(count)))


def in_batch(fn):
    """``fn`` under a vmap of two slices that share all arguments but the first."""

    def batched(first, *rest):
        return vmap(lambda x: fn(x, *rest))(torch.stack([first, first * 0.9]))

    return batched


def check_late_transforms(fn, *args):
    """The forward runs fused, and cannot know that its backward will be differentiated."""
    result, pullback = vjp(fn, *args)
    check_derivatives(pullback, torch.randn_like(result))

    leaves = [x.clone().requires_grad_() for x in args]
    first = gradient(fn, len(args))
    for outer in (
        first,
        in_batch(first),
        gradient(in_batch(fn), len(args)),
        jacrev(lambda *xs: fn(*xs).flatten()[:2], tuple(range(len(args)))),
        lambda *xs: jvp(fn, xs, tuple(x.cos() for x in xs))[1],
    ):
        assert torch.autograd.gradcheck(outer, leaves, fast_mode=True, rtol=1e-5, atol=1e-7)


def check_against_eager(fn, *args):
    """Every route gives eager's value and first derivatives, even where ``fn`` has a kink."""
    leaves = [x.clone().requires_grad_() for x in args]
    expected = fn(*leaves)
    cotangent, tangents = torch.randn_like(expected), tuple(map(torch.randn_like, args))
    gradients = torch.autograd.grad(expected, leaves, cotangent)

    def value_and_gradients(*xs):
        result, pullback = vjp(fn, *xs)
        return result, pullback(cotangent)

    assert_close(value_and_gradients(*args), (expected, gradients))
    found, second = jvp(value_and_gradients, args, tangents)
    assert_close(found, (expected, gradients))
    assert_close(jvp(vjp(fn, *args)[1], (cotangent,), (cotangent,)), (gradients, gradients))

    result, tangent = jvp(fn, args, tangents)
    assert_close(result, expected)
    slope = sum((g * t).sum() for g, t in zip(gradients, tangents, strict=True))
    assert_close((tangent * cotangent).sum().to(slope.dtype), slope)

    reverse = vjp(lambda *xs: value_and_gradients(*xs)[1], *args)[1](tangents)
    assert all(x.isfinite().all() for x in reverse)
    assert_close(second[1], reverse)


class OpCounts(TorchDispatchMode):
    """How often each op reaches its kernel, by name."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


def count_ops(fn, *args):
    with OpCounts() as mode:
        fn(*args)
    return mode.counts


def check_stays_fused(fn, *args, kernels, formula_op):
    """One reverse pass runs a forward and a backward kernel, and nothing of the formula."""
    first = gradient(fn, 1)
    for stack in (first, in_batch(first), gradient(in_batch(fn), 1), jacrev(fn)):
        for is_parameter in (False, True):
            counts = count_ops(stack, *(x.clone().requires_grad_(is_parameter) for x in args))
            assert ["backward" in name for name in counts if kernels in name] == [False, True]
            assert formula_op not in counts
    assert formula_op in count_ops(gradient(lambda *xs: jvp(fn, xs, xs)[1], 1), *args)
