"""The gradients of ``layer_norm``. It is no op, and takes what ``serves_directly`` accepts."""

from __future__ import annotations

from torch import Tensor

from batchrules.native import library
from batchrules.native.op import batch_of, dense_rows


def layer_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor, wants_x: bool
) -> list[Tensor]:
    """Those of the input, the weight and the bias. ``x`` is (slices, rows, width), and the first
    dims broadcast. The first result is empty if it is not wanted."""
    _, rows, width = x.shape
    operands, shapes = (grad, mean, rstd, weight), [(rows, width), (rows,), (rows,), (width,)]
    if [(t.shape[1:], t.dtype) for t in operands] != [(shape, x.dtype) for shape in shapes]:
        raise RuntimeError(f"layer_norm_backward expects operands that fit {list(x.shape)}")
    batch = batch_of(x, *operands)
    of_x = x.new_empty(batch, rows, width * wants_x)
    results = [of_x, x.new_empty(batch, width), x.new_empty(batch, width)]
    if not (batch and rows and width):
        return [result.zero_() for result in results]
    dense = dense_rows(grad), dense_rows(x), mean, rstd, dense_rows(weight)
    library.call("layer_norm_backward", results, *dense)
    return results
