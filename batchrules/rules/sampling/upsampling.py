"""The modes of ``interpolate`` that PyTorch has no rule for: "nearest-exact" and "lanczos"."""

from typing import Any

from batchrules.authoring import Batched, Family, OpOverload, aten, merge_first_dim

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
