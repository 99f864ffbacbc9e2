"""``nonzero`` and what is built on it, where all slices select equally many elements."""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, ask, aten, per_sample, rehearse
from batchrules.rules.indexing.advanced import HAS_MASK, MASKS, Indices, without_masks
from batchrules.rules.indexing.indices import common_length, flat

family = Family("dynamic_shapes")

REFUSES = "raises even where all slices agree on the shape"

family.composite(aten.where.default, aten.nonzero_numpy, replaces=REFUSES)


@family.rule(aten.argwhere.default, replaces=REFUSES)
def argwhere(x: Batched) -> Any:
    """PyTorch can loop over this one while tracing."""
    return per_sample(torch.nonzero, x) if ask.has_values(x.value) else NotImplemented


@family.rule(aten.nonzero.default, replaces=REFUSES)
def nonzero(x: Batched) -> Batched:
    count = common_length(Batched(flat(x).count_nonzero(1)), "a selection", "use torch.where")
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

    def call(x: Tensor, mask: Tensor) -> Tensor:
        x, mask = torch.broadcast_tensors(x, mask)
        return x.flatten()[mask.flatten()]

    return per_sample(call, x, mask)
