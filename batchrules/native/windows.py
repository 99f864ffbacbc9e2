"""Adding up overlapping windows. It is no op, and takes what ``serves_directly`` accepts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from batchrules.native import library


def summed(values: Tensor, shape: Sequence[int], windows_of: Callable[[Tensor], Tensor]) -> Tensor:
    """The transpose of ``windows_of``, which views each slice along the first dim of ``shape``."""
    total = values.new_zeros(shape)
    windows = windows_of(total)
    if windows.shape != values.shape or windows.dim() < 2 or windows.size(0) != shape[0]:
        raise RuntimeError(f"expected windows of {list(windows.shape)}, got {list(values.shape)}")
    if values.numel():
        # The values are the larger tensor, so they are read in the order of their memory.
        dims, sizes, strides = range(1, values.dim()), values.shape, values.stride()
        order = 0, *sorted(dims, key=lambda dim: (sizes[dim] > 1, -strides[dim]))
        library.call("add_windows", windows.permute(order), values.permute(order))
    return total
