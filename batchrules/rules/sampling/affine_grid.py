"""``affine_grid``: each transform times the pixels' positions, which all slices share."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, aten, merge_first_dim

family = Family("affine_grid")


@family.rule(aten.affine_grid_generator)
def affine_grid(theta: Batched, size: list[int], align_corners: bool) -> Batched:
    axes = len(size) - 2
    if axes not in (2, 3) or theta.shape != (size[0], axes, axes + 1):
        # The op refuses most of these, in its own words.
        counts = [count * theta.batch_size for count in size[:1]]
        return merge_first_dim(aten.affine_grid_generator, theta, counts + size[1:], align_corners)
    positions = _positions(theta, size, align_corners)
    # Autocast, where it is on, has chosen the dtype of the positions.
    grids = theta.move().to(positions.dtype) @ positions.T
    return Batched(grids.mT.contiguous().unflatten(2, size[2:]))


@family.rewrite(aten.affine_grid_generator_backward)
def affine_grid_backward(grad: Tensor, size: list[int], align_corners: bool) -> Tensor:
    """PyTorch's composite loops under vmap, and raises under grad for an axis of one pixel."""
    axes = len(size) - 2
    if axes not in (2, 3) or grad.shape != (size[0], *size[2:], axes):
        return NotImplemented
    return grad.flatten(1, -2).mT @ _positions(grad, size, align_corners)


@family.rule(
    aten.cudnn_affine_grid_generator, aten.cudnn_affine_grid_generator_backward, with_op=True
)
def cudnn_affine_grid(op: OpOverload, x: Batched, count: int, *size: int) -> Batched:
    return merge_first_dim(op, x, count * x.batch_size, *size)


def _positions(like: Tensor | Batched, size: list[int], align_corners: bool) -> Tensor:
    """One row of homogeneous coordinates per pixel. The op itself builds them per transform."""
    axes = len(size) - 2
    identity = torch.eye(axes, axes + 1, dtype=like.dtype, device=like.device)
    grid = aten.affine_grid_generator(identity[None], [1, *size[1:]], align_corners)
    return F.pad(grid.flatten(0, -2), (0, 1), value=1)
