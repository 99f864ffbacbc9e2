"""Sparse operands and rare dtypes, which an op may take although the ops in its rule do not."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from batchrules._torch import dispatcher, values
from batchrules.core.registry import Entry
from batchrules.core.signature import Signature, items_at

_LACKS_A_DTYPE = ("\" not implemented for '", "Promotion for ")


def write_counts(sig: Signature, args: list[Any], kwargs: dict[str, Any]) -> list[int | None]:
    return [values.write_count(t) for t in items_at(sig.written, args, kwargs) if t is not None]


def is_left_to_pytorch(
    entry: Entry,
    error: RuntimeError,
    counts: list[int | None] | None,
    sig: Signature,
    args: list[Any],
    kwargs: dict[str, Any],
) -> bool:
    """Whether our rule failed on such an operand, with its targets still at these ``counts``."""
    if not entry.is_ours or entry.family == "sparse":  # That one means what it says of them.
        return False
    if not dispatcher.is_fallback_enabled():  # That error would hide this one.
        return False
    if counts and (None in counts or counts != write_counts(sig, args, kwargs)):
        return False
    if any(phrase in str(error) for phrase in _LACKS_A_DTYPE):
        return True
    tensors = (t for t in items_at(sig.tensors, args, kwargs) if isinstance(t, Tensor))
    return any(tensor.layout != torch.strided for tensor in tensors)
