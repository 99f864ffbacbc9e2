"""Built-in rules that are right, but for an empty batch: there they raise, or give a wrong shape.

Most of them fold the batch into a dim, whose size cannot be told afterwards if the product is 0.
"""

from typing import Any

from batchrules.authoring import Batched, Family, OpOverload, aten, on_stand_in, only, per_sample

family = Family("empty_batches")

WITH_BACKWARD = (
    *("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
    *("max_pool2d_with_indices", "max_pool3d_with_indices"),
    *("adaptive_max_pool2d", "adaptive_max_pool3d"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    *("reflection_pad1d", "reflection_pad2d", "reflection_pad3d"),
    *("replication_pad1d", "replication_pad2d", "replication_pad3d"),
)
_NAMES = (
    *WITH_BACKWARD,
    *(f"{name}_backward" for name in WITH_BACKWARD),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "im2col", "col2im"),
    *("_fft_c2c", "_fft_c2r", "_fft_r2c"),
    *("native_batch_norm", "native_batch_norm_backward", "cudnn_batch_norm_backward"),
    *("native_group_norm", "native_group_norm_backward", "convolution", "convolution_backward"),
)


@family.rule(
    *(getattr(aten, name).default for name in _NAMES),
    replaces="raises or gives the wrong shape for an empty batch",
    with_op=True,
    when=only.empty,
    takes_empty_batch=True,
)
def empty_batch(op: OpOverload, x: Batched, *args: Any) -> Any:
    if x.batch_size:
        return NotImplemented
    return on_stand_in(per_sample)(op, x, *args)
