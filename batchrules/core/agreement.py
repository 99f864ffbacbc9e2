"""Turning a batched tensor into one Python value, which needs all slices to agree."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from batchrules._torch import values, wrappers
from batchrules.core.batched import Batched

_MOST_VALUES_SHOWN = 4


class Table(NamedTuple):
    """A Python value for each slice of some vmaps, in the order of their nested loops."""

    values: list[Any]
    # The batch size of each of those vmaps by its level, outermost first.
    sizes: dict[int, int]

    def per_slice(self, level: int) -> list[str]:
        """As text, NaN equals NaN and -0.0 differs from 0.0."""
        if len(self.sizes) == 1:
            return list(map(repr, self.values))
        step = math.prod(size for inner, size in self.sizes.items() if inner > level)
        rows: list[list[Any]] = [[] for _ in range(self.sizes[level])]
        for place, value in enumerate(self.values):
            rows[place // step % len(rows)].append(value)
        return list(map(repr, rows))


# Hears of each read, and whether the slices agree. It may raise to regroup them.
listener: Callable[[str, Table, bool], None] | None = None


def table_of(per_slice: Tensor | Batched) -> Table:
    """For an empty batch zeros stand in, as they do for a rule."""
    tensor = per_slice.expand() if isinstance(per_slice, Batched) else per_slice
    with wrappers.without_function_modes():
        plain, levels = wrappers.by_level(wrappers.up_to_date(tensor))
        levels += [wrappers.depth() + 1] * isinstance(per_slice, Batched)
        sizes = dict(zip(levels, plain.shape, strict=False))
        with values.outside_transforms():
            rows = plain if len(levels) == 1 else plain[None].flatten(0, len(levels))
            return Table(
                (rows if len(rows) else rows.new_zeros(1, *rows.shape[1:])).tolist(), sizes
            )


def agreed(what: str, per_slice: Tensor | Batched, way_out: str) -> Any:
    """The Python value, as from ``tolist``, that ``per_slice`` has in every slice.

    Where slices differ, ``batchrules.vmap`` regroups them. Under any other vmap this raises a
    RuntimeError that names ``what`` and suggests ``way_out``. On a GPU it waits for the device.
    """
    return common_value(what, table_of(per_slice), way_out)


def common_value(what: str, table: Table, way_out: str) -> Any:
    found = table.values
    agrees = len(set(map(repr, found))) == 1
    if listener is not None:
        listener(what, table, agrees)
    if not agrees:
        raise RuntimeError(
            f"vmap: {what} must give one Python value for the whole batch, but the "
            f"{len(found)} slices disagree: {_describe(found)}. Use batchrules.vmap in place of "
            f"torch.func.vmap, which regroups the slices by that value. Or {way_out}."
        )
    return found[0]


def _describe(found: list[Any]) -> str:
    counts = Counter(map(repr, found))
    parts = [f"{value} in {count}" for value, count in counts.most_common(_MOST_VALUES_SHOWN)]
    rest = len(counts) - len(parts)
    parts += [f"and {rest} more"] if rest else []
    parts += [f"so it ranges from {min(found)} to {max(found)}"] if type(found[0]) is int else []
    return ", ".join(parts)
