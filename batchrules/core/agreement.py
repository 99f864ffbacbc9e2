"""Turning a batched tensor into one Python value, which needs all slices to agree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._torch import values, wrappers
from batchrules.core.batched import Batched

_MOST_VALUES_SHOWN = 4


class Table(NamedTuple):
    """A value for each slice. ``values`` has a leading dim for each of the vmaps at ``levels``."""

    values: Tensor
    levels: list[int]

    def per_slice(self, level: int) -> list[str]:
        """As text, NaN equals NaN and -0.0 differs from 0.0."""
        with wrappers.unseen():
            return list(map(repr, self.values.movedim(self.levels.index(level), 0).tolist()))


# Hears of each read, and whether the slices agree. It may raise to regroup them.
listener: Callable[[str, Table, bool], None] | None = None


def table_of(per_slice: Tensor | Batched) -> Table:
    is_operand = isinstance(per_slice, Batched)
    tensor = per_slice.expand() if isinstance(per_slice, Batched) else per_slice
    with wrappers.without_function_modes():
        # The copy applies what functionalization owes, and drops conjugate and negative bits.
        plain, levels = wrappers.by_level(tensor.detach().clone())
    return Table(plain, [*levels, wrappers.depth() + 1] if is_operand else levels)


def agreed(what: str, per_slice: Tensor | Batched, way_out: str) -> Any:
    """The Python value, as from ``tolist``, that ``per_slice`` has in every slice.

    Where slices differ, ``batchrules.vmap`` regroups them. Under any other vmap this raises a
    RuntimeError that names ``what`` and suggests ``way_out``. On a GPU it waits for the device.
    """
    return common_value(what, table_of(per_slice), way_out)


def common_value(what: str, table: Table, way_out: str) -> Any:
    with values.outside_transforms(), wrappers.without_function_modes():
        rows = (
            table.values.flatten(0, len(table.levels) - 1) if table.levels else table.values[None]
        )
        if not rows.size(0):  # An outer vmap's batch is empty. Zero stands in, as for this one's.
            return torch.zeros(rows.shape[1:], dtype=rows.dtype).tolist()
        found = rows.tolist()
    counts = Counter(map(repr, found))
    if listener is not None:
        listener(what, table, len(counts) == 1)
    if len(counts) > 1:
        raise RuntimeError(
            f"vmap: {what} must give one Python value for the whole batch, but the "
            f"{len(found)} slices disagree: {_describe(counts)}. Use batchrules.vmap in place of "
            f"torch.func.vmap, which regroups the slices by that value. Or {way_out}."
        )
    return found[0]


def _describe(counts: Counter[str]) -> str:
    parts = [f"{value} in {count}" for value, count in counts.most_common(_MOST_VALUES_SHOWN)]
    rest = len(counts) - len(parts)
    return ", ".join(parts) + (f", and {rest} more" if rest else "")
