"""Pooling over blocks that tile an image. No ops: they take what ``serves_directly`` accepts."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from batchrules.native import library


def averaged(image: Tensor, block: Sequence[int], divisor: int) -> Tensor:
    """The sum of each block of the last two dims, over ``divisor``."""
    if not tiles(block, image.shape[-2:]):
        raise RuntimeError(f"blocks of {list(block)} do not tile {list(image.shape)}")
    sides = image.size(-2) // block[0], image.size(-1) // block[1]
    return _computed("average_blocks", image, sides, divisor)


def spread(grad: Tensor, block: Sequence[int], divisor: int) -> Tensor:
    """The transpose of ``averaged``."""
    sides = grad.size(-2) * block[0], grad.size(-1) * block[1]
    return _computed("spread_blocks", grad, sides, divisor)


def tiles(block: Sequence[int], sides: Sequence[int]) -> bool:
    return len(block) == len(sides) == 2 and all(
        0 < size <= side and side % size == 0 for size, side in zip(block, sides, strict=True)
    )


def _computed(name: str, x: Tensor, sides: tuple[int, int], divisor: int) -> Tensor:
    out = x.new_empty(*x.shape[:-2], *sides)
    if out.numel():
        library.call(name, *(t.contiguous().view(-1, *t.shape[-2:]) for t in (out, x)), divisor)
    return out
