"""Writes into a tensor that overlaps another operand.

PyTorch refuses those only where both tensors are dense. A slice may be while its batch is not.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from batchrules._torch import layers, values
from batchrules.core.signature import Signature, items_at, map_at


def refuse(sig: Signature, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Raise if the op would for one slice, because a target shares memory with another operand."""
    tensors = [t for t in items_at(sig.tensors, args, kwargs) if isinstance(t, Tensor)]
    if len(tensors) < 2:
        return
    memories = [values.memory_of(tensor) for tensor in tensors]
    if len(set(map(id, memories))) == len(memories):
        return
    for target in items_at(sig.written, args, kwargs):
        memory = values.memory_of(target)
        aliases = [t for t, its in zip(tensors, memories, strict=True) if its is memory]
        if len(aliases) > 1 and _is_checked(target):
            near = [t for t in aliases if t.dtype == target.dtype and _may_meet(t, target)]
            if len(near) > 1:
                _rehearse(sig, near, args, kwargs)


def _is_checked(target: Tensor) -> bool:
    """Functionalization makes overlap harmless, and a tracer would record the rehearsal."""
    return layers.has_values(target) and not any(map(values.is_functionalized, layers.peel(target)))


def _may_meet(a: Tensor, b: Tensor) -> bool:
    """Whether the first slices are dense, and their stretches of memory overlap."""
    are_dense = all(0 < t.numel() == _span(t) for t in (a, b))
    return are_dense and -a.numel() < _start(a) - _start(b) < b.numel()


def _rehearse(
    sig: Signature, aliases: list[Tensor], args: list[Any], kwargs: dict[str, Any]
) -> None:
    """Call the op on zeros, of which those for ``aliases`` lie as their first slices do."""
    starts = {id(t): _start(t) for t in aliases}
    first = min(starts.values())
    length = max(starts[id(t)] + t.numel() for t in aliases) - first

    def stand_in(item: Any) -> Any:
        if id(item) in starts:
            return scratch.as_strided(item.shape, item.stride(), starts[id(item)] - first)
        if isinstance(item, Tensor):
            return torch.zeros(item.shape, dtype=item.dtype, device=item.device)
        return item

    with values.outside_transforms():
        scratch = torch.zeros(length, dtype=aliases[0].dtype, device=aliases[0].device)
        zeros, named = map_at(sig.tensors, stand_in, args, kwargs)
        try:
            sig.op(*zeros, **named)
        except (RuntimeError, IndexError) as error:
            if "single memory location" in str(error):  # Other errors may be due to the zeros.
                raise


def _span(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _start(tensor: Tensor) -> int:
    plain = layers.plain(tensor)
    return int(plain.storage_offset())
