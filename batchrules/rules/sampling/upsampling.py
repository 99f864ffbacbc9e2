"""``interpolate``: the modes that PyTorch has no rule for, and doubling an image by "nearest"."""

from typing import Any

from batchrules import native
from batchrules.authoring import Batched, Family, OpOverload, aten, merge_first_dim, only
from batchrules.rules.sizes import WORTH_PYTHON

family = Family("upsampling")

family.merges_into_first_dim(
    aten._upsample_nearest_exact1d,
    aten._upsample_nearest_exact2d,
    aten._upsample_nearest_exact3d,
    aten._upsample_lanczos2d_aa,
)

_BACKWARDS = (
    aten._upsample_nearest_exact1d_backward,
    aten._upsample_nearest_exact2d_backward,
    aten._upsample_nearest_exact3d_backward,
    aten._upsample_lanczos2d_aa_backward,
)


@family.rule(*_BACKWARDS, with_op=True)
def upsample_backward(
    op: OpOverload, grad: Batched, output_size: list[int], input_shape: list[int], *args: Any
) -> Batched:
    merged_shape = [grad.batch_size * input_shape[0], *input_shape[1:]]
    return merge_first_dim(op, grad, output_size, merged_shape, *args)


_WHY = "is several times slower at doubling an image on the CPU"
_BLOCK = 2, 2


@family.rule(
    aten.upsample_nearest2d.default,
    aten._upsample_nearest_exact2d.default,
    replaces=_WHY,
    when=native.BUILT & only.cpu(0) & only.large(WORTH_PYTHON // 4),
)
def double(x: Batched, output_size: list[int], *scales: float | None) -> Any:
    if not (_suits_kernel(x, scales) and output_size == [2 * side for side in x.shape[2:]]):
        return NotImplemented
    return Batched(native.pooling.spread(x.move(), _BLOCK, 1))


@family.rule(
    aten.upsample_nearest2d_backward.default,
    aten._upsample_nearest_exact2d_backward.default,
    replaces=_WHY,
    when=native.BUILT & only.cpu(0) & only.large(WORTH_PYTHON),
)
def add_up_blocks(
    grad: Batched, output_size: list[int], input_shape: list[int], *scales: float | None
) -> Any:
    fits = list(grad.shape) == [*input_shape[:2], *output_size]
    is_doubled = fits and output_size == [2 * side for side in input_shape[2:]]
    if not (is_doubled and _suits_kernel(grad, scales)):
        return NotImplemented
    return Batched(native.pooling.averaged(grad.move(), _BLOCK, 1))


def _suits_kernel(x: Batched, scales: tuple[float | None, ...]) -> bool:
    """A scale that is given decides where pixels come from, whatever the sizes."""
    return (
        native.serves_directly(x.value)
        and x.ndim == 4
        and x.value.numel() > 0
        and all(scale in (None, 2) for scale in scales)
        and x.move()[0].is_contiguous()  # Another layout would pass to the result.
    )
