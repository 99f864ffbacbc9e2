"""``x[i]`` at a batched 0-d ``i`` under ``grad`` or ``jvp``.

Their wrapper hides from indexing that ``i`` is batched, so it calls ``i.item()`` and then
``select``. Where the slices disagree, ``item`` answers 0 and leaves ``i`` for that ``select``.
"""

from __future__ import annotations

import sys
import threading
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import dispatcher, layers, subscripts
from batchrules._torch.dispatcher import Kernel, OpOverload
from batchrules.core import agreement, registry

# Its own, and the one that it relies on.
FAMILIES = ("dynamic_shapes", "narrow")
_ITEM, _SELECT = torch.ops.aten.item.default, torch.ops.aten.select.int
_INDICES = (torch.int8, torch.int16, torch.int32, torch.int64)


class _Left(threading.local):
    index: Tensor | None = None
    # The frame and the instruction that it is for. The ``select`` may never come.
    subscript: tuple[int, int] | None = None


_left = _Left()
_overrides: dict[OpOverload, dispatcher.Override] = {}


def serve(is_wanted: bool) -> None:
    subscripts.tell_apart(is_wanted)
    if is_wanted:
        _override(_ITEM, _item_kernel)
    while _overrides and not is_wanted:
        _overrides.popitem()[1].remove()


def _override(op: OpOverload, make_kernel: Any) -> None:
    if op not in _overrides:
        with registry.lock, dispatcher.overriding():
            if op not in _overrides:
                _overrides[op] = dispatcher.Override(op, dispatcher.REWRITE_KEY, make_kernel)


def _item_kernel(previous: Kernel) -> Kernel:
    def kernel(keyset: Any, index: Tensor) -> Any:
        caller, _left.index = sys._getframe().f_back, None
        if not (caller and subscripts.is_subscript(caller) and _differs(index)):
            return previous(keyset, index)
        _override(_SELECT, _select_kernel)  # Only now, since it slows every select.
        _left.index, _left.subscript = index, (id(caller), caller.f_lasti)
        return 0

    return kernel


def _differs(index: Tensor) -> bool:
    is_batched = not index.dim() and index.dtype in _INDICES and layers.batch_levels(index)
    if not (is_batched and layers.has_values(index)):
        return False
    return len(set(agreement.table_of(index).values)) > 1


def _select_kernel(previous: Kernel) -> Kernel:
    def kernel(keyset: Any, x: Tensor, dim: int, place: int) -> Tensor:
        if _left.index is None:
            return previous(keyset, x, dim, place)
        caller, index, _left.index = sys._getframe().f_back, _left.index, None
        if not caller or _left.subscript != (id(caller), caller.f_lasti):
            return previous(keyset, x, dim, place)
        # Like the view that the loop gets, narrow's result passes writes on to ``x``.
        return torch.narrow(x, dim, index, 1).squeeze(dim)

    return kernel
