"""``cdist`` and ``pdist``: by the direct sum for every p, and by a matrix product for p = 2."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import vmap

from batchrules.core.ops import aten
from batchrules.native.op import Gradients, Op, Shape, dense_rows, over_slices

# The value of cdist's compute_mode that rules out the matrix product.
DIRECT = 2
# A strip of points is laid out on the stack. Kept in step with ``cpp/euclidean.cpp``.
MOST_FEATURES = 256


class _Cdist(Op):
    schema = "cdist(Tensor x1, Tensor x2, float p) -> Tensor"
    saves_result = True

    def shape(self, x1: Tensor, x2: Tensor, p: float) -> Shape:
        batch = self.leading((x1, 2), (x2, 2))
        self.require(x1.size(-1) == x2.size(-1), "the same number of columns", x1, x2)
        _check_norm(p)
        return *batch, x1.size(-2), x2.size(-2)

    def kernel_arguments(self, out: Tensor, *args: Any) -> Sequence[Any]:
        x1, x2, p = args
        return out, dense_rows(x1), dense_rows(x2), p

    def reference(self, x1: Tensor, x2: Tensor, p: float) -> Tensor:
        return aten._cdist_forward(x1, x2, p, DIRECT)

    def gradients(self, wanted: Sequence[bool], cotangent: Tensor, *args: Any) -> Gradients:
        x1, x2, p, dist = args
        return _gradients(lambda *ts: cdist_backward(*ts, p), wanted, cotangent, x1, x2, dist)


class _CdistBackward(Op):
    schema = "cdist_backward(Tensor grad, Tensor x1, Tensor x2, Tensor dist, float p) -> Tensor"

    def shape(self, grad: Tensor, x1: Tensor, x2: Tensor, dist: Tensor, p: float) -> Shape:
        batch = self.leading((grad, 2), (x1, 2), (x2, 2), (dist, 2))
        fit = grad.shape[-2:] == dist.shape[-2:] == cdist.shape(x1, x2, p)[-2:]
        self.require(fit, "one gradient and one distance per pair", grad, x1, x2, dist)
        return *batch, *x1.shape[-2:]

    def kernel_arguments(self, out: Tensor, *args: Any) -> Sequence[Any]:
        grad, x1, x2, dist, p = args
        return out, grad, dense_rows(x1), dense_rows(x2), dist, p

    def reference(self, grad: Tensor, x1: Tensor, x2: Tensor, dist: Tensor, p: float) -> Tensor:
        def backward(grad: Tensor, x1: Tensor, x2: Tensor, dist: Tensor) -> Tensor:
            return aten._cdist_backward(grad, x1, x2, p, dist)

        batch = self.shape(grad, x1, x2, dist, p)[:-2]
        dense = (t.expand(1, *batch, -1, -1).contiguous() for t in (grad, x1, x2, dist))
        # Under a vmap the rules supply the op's derivative, which torch 2.13 lacks.
        return vmap(backward)(*dense)[0]


class _Euclidean(Op):
    """By a matrix product, which rounds as eager's does for many points."""

    schema = "euclidean(Tensor x1, Tensor x2) -> Tensor"
    saves_result = True

    def shape(self, x1: Tensor, x2: Tensor) -> Shape:
        batch = self.leading((x1, 2), (x2, 2))
        fit = x1.size(-1) == x2.size(-1) <= MOST_FEATURES
        self.require(fit, f"the same number of columns, up to {MOST_FEATURES}", x1, x2)
        return *batch, x1.size(-2), x2.size(-2)

    def kernel_arguments(self, out: Tensor, *args: Any) -> Sequence[Any]:
        return out, *map(dense_rows, args)

    def reference(self, x1: Tensor, x2: Tensor) -> Tensor:
        return aten._euclidean_dist(x1, x2)

    def gradients(self, wanted: Sequence[bool], cotangent: Tensor, *args: Any) -> Gradients:
        return _gradients(euclidean_backward, wanted, cotangent, *args)


class _EuclideanBackward(Op):
    schema = "euclidean_backward(Tensor grad, Tensor x1, Tensor x2, Tensor dist) -> Tensor"

    def shape(self, grad: Tensor, x1: Tensor, x2: Tensor, dist: Tensor) -> Shape:
        batch = self.leading((grad, 2), (x1, 2), (x2, 2), (dist, 2))
        fit = grad.shape[-2:] == dist.shape[-2:] == (x1.size(-2), x2.size(-2))
        self.require(fit, "one gradient and one distance per pair", grad, x1, x2, dist)
        self.require(x1.size(-1) == x2.size(-1), "the same number of columns", x1, x2)
        return *batch, *x1.shape[-2:]

    def kernel_arguments(self, out: Tensor, *args: Any) -> Sequence[Any]:
        grad, x1, x2, dist = args
        return out, grad, dense_rows(x1), dense_rows(x2), dist

    def reference(self, grad: Tensor, x1: Tensor, x2: Tensor, dist: Tensor) -> Tensor:
        return pushed(x1, x2, push_weights(grad, dist))


class _Pdist(Op):
    schema = "pdist(Tensor x, float p) -> Tensor"
    saves_result = True

    def shape(self, x: Tensor, p: float) -> Shape:
        batch = self.leading((x, 2))
        _check_norm(p)
        return *batch, x.size(-2) * (x.size(-2) - 1) // 2

    def kernel_arguments(self, out: Tensor, *args: Any) -> Sequence[Any]:
        x, p = args
        return out, dense_rows(x), p

    def reference(self, x: Tensor, p: float) -> Tensor:
        return over_slices(lambda x: aten._pdist_forward(x, p), x.dim() - 2, x.contiguous())

    def gradients(self, wanted: Sequence[bool], cotangent: Tensor, *args: Any) -> Gradients:
        x, p, dist = args
        return (pdist_backward(cotangent, x, dist, p),)


class _PdistBackward(Op):
    schema = "pdist_backward(Tensor grad, Tensor x, Tensor dist, float p) -> Tensor"

    def shape(self, grad: Tensor, x: Tensor, dist: Tensor, p: float) -> Shape:
        batch = self.leading((grad, 1), (x, 2), (dist, 1))
        fit = grad.size(-1) == dist.size(-1) == pdist.shape(x, p)[-1]
        self.require(fit, "one gradient and one distance per pair", grad, x, dist)
        return *batch, *x.shape[-2:]

    def kernel_arguments(self, out: Tensor, *args: Any) -> Sequence[Any]:
        grad, x, dist, p = args
        return out, grad, dense_rows(x), dist, p

    def reference(self, grad: Tensor, x: Tensor, dist: Tensor, p: float) -> Tensor:
        def backward(grad: Tensor, x: Tensor, dist: Tensor) -> Tensor:
            return aten._pdist_backward(grad, x, p, dist)

        return over_slices(backward, x.dim() - 2, grad, x.contiguous(), dist.contiguous())


cdist, cdist_backward = _Cdist(), _CdistBackward()
euclidean, euclidean_backward = _Euclidean(), _EuclideanBackward()
pdist, pdist_backward = _Pdist(), _PdistBackward()


def push_weights(grad: Tensor, dist: Tensor) -> Tensor:
    """In the Euclidean gradient each point is pushed away from each other one, by this much."""
    return grad / F.threshold(dist, 0, torch.inf)  # Never 0 / 0, even when differentiated.


def pushed(x: Tensor, others: Tensor, weights: Tensor) -> Tensor:
    return x * weights.sum(-1, keepdim=True) - weights @ others


def _gradients(
    backward: Callable[..., Tensor], wanted: Sequence[bool], grad: Tensor, *saved: Tensor
) -> Gradients:
    x1, x2, dist = saved
    return (
        _summed_gradient(backward, grad, x1, x2, dist) if wanted[0] else None,
        _summed_gradient(backward, grad.mT, x2, x1, dist.mT) if wanted[1] else None,
    )


def _summed_gradient(
    backward: Callable[..., Tensor], grad: Tensor, x: Tensor, others: Tensor, dist: Tensor
) -> Tensor:
    """Where slices share ``x``, their ``others`` are one set of points: no gradient per slice."""
    rows, columns = x.dim() - 2, x.dim() - 1
    shared = [dim for dim in range(rows) if x.size(dim) != dist.size(dim)]
    if not shared:
        return backward(grad, x, others, dist)

    def merge(tensor: Tensor, dim: int) -> Tensor:
        first, end = dim - len(shared), dim + 1
        moved = tensor.movedim(shared, list(range(first, dim)))
        # Not flatten, which the vmap behind ``is_grads_batched`` lacks.
        sizes = moved.shape
        return moved.reshape(*sizes[:first], math.prod(sizes[first:end]), *sizes[end:])

    grad, others, dist = merge(grad, columns), merge(others, rows), merge(dist, columns)
    return backward(grad, x.squeeze(shared), others, dist).view(x.shape)


def _check_norm(p: float) -> None:
    if not p >= 0:
        raise RuntimeError(f"distances need a non-negative p, but got {p}")
