"""Matrix products."""

from typing import Any

from torch import Tensor

from batchrules._torch.dispatcher import OpOverload
from batchrules.core.batched import Batched
from batchrules.core.ops import aten
from batchrules.core.registry import rule_for_each


def _is_column_by_row(a: Tensor, b: Tensor) -> bool:
    return a.dim() == 2 and a.size(1) == 1 and b.shape[:-1] == (1,)


@rule_for_each(aten.mm.default, when=_is_column_by_row)
def outer_product(op: OpOverload, a: Batched, b: Batched) -> Any:
    """The weight gradient of a linear layer that sees one row per sample. A broadcast
    multiplication is several times faster than the ``bmm`` of PyTorch's rule."""
    if a.dtype != b.dtype or not a.dtype.is_floating_point:
        return NotImplemented
    return Batched(a.move().contiguous() * b.move().contiguous())
