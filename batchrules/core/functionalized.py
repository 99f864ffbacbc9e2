"""Writes under an outer ``functionalize``.

That replaces a target by the result of the out-of-place op, in whatever layout this has. A write
to a slice of the target is scattered back instead, which keeps the target's strides.
"""

from __future__ import annotations

from typing import Any

import torch

from batchrules._torch import layers
from batchrules.core.batched import Batched
from batchrules.core.registry import Function
from batchrules.core.signature import Signature, map_at


def may_lose_layout(sig: Signature) -> bool:
    """Whether the op writes values, and ``functionalize`` is among the active transforms."""
    is_functionalized = bool(sig.written) and "Functionalize" in layers.transforms()
    return is_functionalized and torch.Tag.inplace_view not in sig.op.tags


def keeping_layouts(sig: Signature, rule: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        sliced, named = map_at(sig.written, _whole_slice, list(args), kwargs)
        return rule(*sliced, **named)

    return call


def _whole_slice(target: Batched | None) -> Batched | None:
    if target is None or target.ndim < 2 or target.move().is_contiguous():
        return target
    whole = target.value.narrow(0, 0, target.value.size(0))
    return Batched(whole, target.dim, target.batch_size)
