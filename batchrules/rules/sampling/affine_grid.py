"""``affine_grid``: each transform times the pixels' positions, which all slices share."""

from __future__ import annotations

from torch import Tensor

from batchrules import native
from batchrules.authoring import Batched, Family, OpOverload, ask, aten, merge_first_dim
from batchrules.rules.sampling.grid_sample import CUDNN_MAX_IMAGES

family = Family("affine_grid")


@family.rule(aten.affine_grid_generator)
def affine_grid(theta: Batched, size: list[int], align_corners: bool) -> Batched:
    axes = len(size) - 2
    if axes not in (2, 3) or theta.shape != (size[0], axes, axes + 1):
        # The op refuses most of these, in its own words.
        counts = [count * theta.batch_size for count in size[:1]]
        return merge_first_dim(aten.affine_grid_generator, theta, counts + size[1:], align_corners)
    positions = native.affine_grid.positions(theta.value, size[2:], align_corners)
    # Autocast, where it is on, has chosen the dtype of the positions.
    grids = theta.move().to(positions.dtype) @ positions.T
    return Batched(grids.mT.contiguous().unflatten(2, size[2:]))


@family.rewrite(aten.affine_grid_generator_backward)
def affine_grid_backward(grad: Tensor, size: list[int], align_corners: bool) -> Tensor:
    """PyTorch's composite loops under vmap, and raises under grad for an axis of one pixel."""
    axes = len(size) - 2
    if axes not in (2, 3) or grad.shape != (size[0], *size[2:], axes):
        return NotImplemented
    fits = max(size[2:]) <= native.affine_grid.LONGEST_SIDE
    # The kernel's op saves its operand, which eager's does not.
    is_plain = not (ask.under_autocast() or ask.plain_autograd_records(grad))
    if fits and is_plain and native.serves(grad):
        return native.affine_grid.theta_gradient(grad, align_corners)
    return native.affine_grid.theta_gradient.reference(grad, align_corners)


@family.rule(
    aten.cudnn_affine_grid_generator, aten.cudnn_affine_grid_generator_backward, with_op=True
)
def cudnn_affine_grid(op: OpOverload, x: Batched, count: int, *size: int) -> Batched:
    merged = count * x.batch_size
    if not count <= CUDNN_MAX_IMAGES < merged:
        return merge_first_dim(op, x, merged, *size)
    is_forward = op is aten.cudnn_affine_grid_generator.default
    plain = aten.affine_grid_generator if is_forward else aten.affine_grid_generator_backward
    return merge_first_dim(plain, x, [merged, *size], True)
