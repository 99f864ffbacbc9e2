"""``avg_pool2d`` over blocks that tile the image. ATen's CPU kernel goes pixel by pixel."""

from __future__ import annotations

import math
from typing import Any

from batchrules import native
from batchrules.authoring import Batched, Family, aten, only
from batchrules.rules.sizes import WORTH_PYTHON

family = Family("pooling")

_WHY = "is several times slower for blocks that tile the image"
_IS_LARGE = native.BUILT & only.cpu("self") & only.large(WORTH_PYTHON)
# The kernels take a row at a time, and forward they have vectors for blocks of this width alone.
_SHORTEST_ROW, _PAIR = 4, 2


@family.rule(aten.avg_pool2d.default, replaces=_WHY, when=_IS_LARGE)
def average_blocks(x: Batched, *options: Any) -> Any:
    found = _blocks(x, *options)
    if found is None or found[0][1] != _PAIR:
        return NotImplemented
    return Batched(native.pooling.averaged(x.move(), *found))


@family.rule(aten.avg_pool2d_backward.default, replaces=_WHY, when=_IS_LARGE)
def spread_over_blocks(grad: Batched, x: Batched, *options: Any) -> Any:
    found = _blocks(x, *options)
    if found is None or grad.is_shared or not native.serves_directly(grad.value, x.value):
        return NotImplemented
    (height, width), _ = found
    if grad.shape != (*x.shape[:-2], x.shape[-2] // height, x.shape[-1] // width):
        return NotImplemented
    return Batched(native.pooling.spread(grad.move(), *found))


def _blocks(
    x: Batched,
    size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> tuple[list[int], int] | None:
    """A block's sides and what its sum is divided by, or None to leave the call to ATen."""
    block, step, margin = (v * 2 if len(v) == 1 else v for v in (size, stride or size, padding))
    is_served = (
        native.serves_directly(x.value)
        and x.ndim in (3, 4)
        and x.value.numel()
        and (step, margin) == (block, [0, 0])
        and divisor != 0
        and native.pooling.tiles(block, x.shape[-2:])
        and x.shape[-1] >= _SHORTEST_ROW
        and x.move()[0].is_contiguous()  # Another layout would pass to the result.
    )
    return (block, divisor or math.prod(block)) if is_served else None
