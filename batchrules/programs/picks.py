"""``x[i]`` at a batched 0-d ``i``. In the loop that is a view of ``x``; under vmap it is a copy.

So a write to either is carried over to the other.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._torch import wrappers


class Pick(NamedTuple):
    picked: Tensor
    base: Tensor
    key: Any

    def is_in_use(self) -> bool:
        # The tuple and the argument are the two references that always exist.
        return sys.getrefcount(self.picked) > 2 or wrappers.count_aliases(self.picked) > 1


def _is_place(item: Any) -> bool:
    return (
        isinstance(item, Tensor) and not item.dim() and item.dtype not in (torch.bool, torch.uint8)
    )


def exposed(key: Any) -> Any:
    """Indexing calls ``item()`` on a 0-d index, unless it sees that the index is batched."""
    if isinstance(key, tuple):
        return tuple(map(exposed, key))
    return wrappers.down_to_batching(key) if _is_place(key) else key


def gives_view_in_loop(key: Any) -> bool:
    """Whether it has a batched 0-d index, and nothing else that makes a copy."""
    items = key if isinstance(key, tuple) else (key,)
    rest = (item for item in items if isinstance(item, Tensor | list | tuple | bool))
    return any(_is_place(i) and wrappers.is_batched_on_top(i) for i in items) and all(
        map(_is_place, rest)
    )
