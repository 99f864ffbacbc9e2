"""``nonzero`` and what is built on it, where all slices select equally many elements."""

from typing import Any

import torch
from torch import Tensor

from batchrules import native
from batchrules.authoring import Batched, Family, OpOverload, ask, aten, per_sample, rehearse
from batchrules.rules.indexing.advanced import HAS_MASK, MASKS, Indices, without_masks
from batchrules.rules.indexing.indices import common_length, flat, flat_as
from batchrules.rules.sizes import WORTH_PYTHON

family = Family("dynamic_shapes")

REFUSES = "raises even where all slices agree on the shape"
# The kernel for ``nonzero`` starts from the coordinates of all of a slice's elements. It pays for
# each element, and ATen's for each that it finds, so at least one in four must be.
_FEWEST_SLICES, _LEAST_SHARE = 8, 4

family.composite(aten.where.default, aten.nonzero_numpy, replaces=REFUSES)


@family.rule(aten.argwhere.default, replaces=REFUSES)
def argwhere(x: Batched) -> Any:
    """PyTorch can loop over this one while tracing."""
    return per_sample(torch.nonzero, x) if ask.has_values(x.value) else NotImplemented


@family.rule(aten.nonzero.default, replaces=REFUSES)
def nonzero(x: Batched) -> Batched:
    count = _common_count(flat(x), x.batch_size)
    is_rich = count * x.batch_size >= max(WORTH_PYTHON // 2, x.value.numel() // _LEAST_SHARE)
    if is_rich and x.ndim and x.batch_size >= _FEWEST_SLICES and native.masks.serves(x.value):
        everywhere = x.value.new_ones(x.shape).nonzero()
        out = everywhere.new_empty(x.batch_size, count, x.ndim)
        native.masks.pack(out.mT, everywhere.T, flat(x)[:, None])
        return Batched(out)
    return Batched(x.move().nonzero()[:, 1:].reshape(x.batch_size, count, x.ndim))


@family.rule(aten.index.Tensor, replaces=REFUSES, with_op=True, when=HAS_MASK)
def index_by_mask(op: OpOverload, x: Batched, indices: list[Batched | None]) -> Any:
    if not any(i is not None and i.dtype in MASKS and not i.is_shared for i in indices):
        return NotImplemented

    def call(x: Tensor, indices: Indices) -> Tensor:
        for dim, index in enumerate(indices):
            if index is not None and index.dtype in MASKS and not index.dim():  # It adds a dim.
                return call(x.unsqueeze(dim), [*indices[:dim], index[None], *indices[dim + 1 :]])
        return op(x, without_masks(x, indices, torch.nonzero))

    return per_sample(call, x, indices)


@family.rule(aten.masked_select.default, replaces=REFUSES, with_op=True)
def masked_select(op: OpOverload, x: Batched, mask: Batched) -> Any:
    rehearse(op, x, mask)
    if native.masks.serves(mask.value, x.value):
        shape = torch.broadcast_tensors(x.move()[0], mask.move()[0])[0].shape
        chosen = flat_as(mask, shape)
        out = x.value.new_empty(x.batch_size, _common_count(chosen, x.batch_size))
        return Batched(native.masks.pack(out, flat_as(x, shape), chosen))

    def call(x: Tensor, mask: Tensor) -> Tensor:
        x, mask = torch.broadcast_tensors(x, mask)
        return x.flatten()[mask.flatten()]

    return per_sample(call, x, mask)


def _common_count(rows: Tensor, batch_size: int) -> int:
    counts = Batched(rows.count_nonzero(1).expand(batch_size))
    return common_length(counts, "a selection", "use torch.where")
