"""The gradient of ``affine_grid``, for which ATen makes a very thin matrix product per slice."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._torch import custom_ops
from batchrules.core.ops import aten
from batchrules.native.op import Gradients, Op, Shape

# Up to here float32 can count half pixels.
LONGEST_SIDE = 2**23
# Making the positions takes some thirty ops, which for a small grid is most of the time.
_MOST_KEPT_PIXELS = 2**12


class _ThetaGradient(Op):
    """A slice is one grid, ``[*pixels, axes]``."""

    schema = "affine_grid_backward(Tensor grad, bool align_corners) -> Tensor"

    def shape(self, grad: Tensor, align_corners: bool) -> Shape:
        self.require(grad.dim() > 0 and grad.size(-1) in (2, 3), "2 or 3 coordinates", grad)
        axes = grad.size(-1)
        return *self.leading((grad, axes + 1)), axes, axes + 1

    def kernel_arguments(self, out: Tensor, *args: Any) -> Sequence[Any]:
        grad, align_corners = args
        has_dense_rows = grad.stride()[-2:] == (grad.size(-1), 1)
        return out, grad if has_dense_rows else grad.contiguous(), align_corners

    def reference(self, grad: Tensor, align_corners: bool) -> Tensor:
        axes = grad.size(-1)
        return grad.flatten(-axes - 1, -2).mT @ _positions(grad, align_corners)

    def gradients(self, wanted: Sequence[bool], cotangent: Tensor, *args: Any) -> Gradients:
        return ((_positions(*args) @ cotangent.mT).reshape(args[0].shape),)


theta_gradient = _ThetaGradient()


def positions(like: Tensor, pixels: Sequence[int], align_corners: bool) -> Tensor:
    """One row of homogeneous coordinates per pixel. ATen builds them per transform."""
    is_plain = custom_ops.are_bare(like) and not custom_ops.is_in_function_mode()
    if is_plain and math.prod(pixels) <= _MOST_KEPT_PIXELS:
        return _kept_positions(like.dtype, like.device, tuple(pixels), align_corners)
    return _new_positions(like.dtype, like.device, pixels, align_corners)


def _new_positions(
    dtype: torch.dtype, device: torch.device, pixels: Sequence[int], align_corners: bool
) -> Tensor:
    axes = len(pixels)
    identity = torch.eye(axes, axes + 1, dtype=dtype, device=device)
    grid = aten.affine_grid_generator(identity[None], [1, 1, *pixels], align_corners)
    return F.pad(grid.flatten(0, -2), (0, 1), value=1)


_kept_positions = functools.lru_cache(8)(_new_positions)


def _positions(grid: Tensor, align_corners: bool) -> Tensor:
    return positions(grid, grid.shape[-grid.size(-1) - 1 : -1], align_corners)
