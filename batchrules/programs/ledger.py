"""Running statistics and counters: updates that the program makes, and does not read back.

Each run notes them instead. At the end they are applied in the loop's order, in closed form.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._torch import layers, wrappers
from batchrules.programs import captured
from batchrules.programs.calls import Args, Kwargs
from batchrules.programs.run import Run


class Blend(NamedTuple):
    """``target.lerp_(value, weight)``. A counter as the weight stands for 1 over its count."""

    value: Tensor
    weight: float | Tensor


class Account(NamedTuple):
    target: Tensor
    # The steps of a counter, or the blends into an average.
    entries: list[Any]


# What one run has noted, by the memory of the target.
Page = dict[int, Account]


def entry_for(run: Run, func: Any, args: Args, kwargs: Kwargs) -> int | Blend | None:
    """The entry that stands for a write, if it is of a kind that can wait."""
    if kwargs or not isinstance(args[0], Tensor) or layers.records_grad(args[0]):
        return None
    if func is Tensor.add_ and type(args[1]) is int and not args[0].is_floating_point():
        return args[1]
    if func is Tensor.lerp_ and isinstance(args[2], int | float) and not layers.in_forward_mode():
        target, value, weight = args
        is_alike = value.shape == target.shape and value.dtype == target.dtype
        if is_alike and not layers.records_grad(value):
            return blend(run, value, weight)
    return None


def blend(run: Run, value: Tensor, weight: float | Tensor) -> Blend | None:
    if any(level > run.level for level in layers.batch_levels(value)):
        return None
    return Blend(wrappers.under(value.detach().clone(), run.level), weight)


def enter(run: Run, target: Tensor, entry: int | Blend) -> None:
    account = run.page.setdefault(wrappers.memory_of(target), Account(target, []))
    if _layout(account.target) != _layout(target):  # Two parts of one memory.
        run.state.reads.add(wrappers.memory_of(target))
    account.entries.append(entry)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def settle(pages: Sequence[tuple[Sequence[int], Page]], level: int) -> None:
    """Apply the pages of the finished runs, each given with its slices."""
    accounts: dict[int, list[tuple[Sequence[int], Account]]] = {}
    for rows, page in pages:
        for memory, account in page.items():
            accounts.setdefault(memory, []).append((rows, account))
    # Averages come first, since they may read a counter as it was.
    for parts in sorted(accounts.values(), key=lambda parts: _is_counter(parts[0][1])):
        target = wrappers.under(parts[0][1].target, level - 1)
        with torch.no_grad():
            if _is_counter(parts[0][1]):
                steps = sum(len(rows) * sum(account.entries) for rows, account in parts)
                captured.write(Tensor.add_, (target, steps), {})
            else:
                _blend_all(target, parts, level)


def _is_counter(account: Account) -> bool:
    return isinstance(account.entries[0], int)


def _blend_all(target: Tensor, parts: list[tuple[Sequence[int], Account]], level: int) -> None:
    blends = [(rows, entry) for rows, account in parts for entry in account.entries]
    updates = [(row, entry.weight) for rows, entry in blends for row in rows]
    if not updates:
        return
    order = sorted(range(len(updates)), key=lambda i: updates[i][0])
    counter = next((weight for _, weight in updates if isinstance(weight, Tensor)), None)
    count = 0 if counter is None else int(wrappers.under(counter, level - 1))
    shares, kept = [0.0] * len(updates), 1.0
    for turn, i in reversed(list(enumerate(order, 1))):
        weight = updates[i][1]
        weight = 1 / (count + turn) if isinstance(weight, Tensor) else weight
        shares[i], kept = weight * kept, kept * (1 - weight)
    if kept == 1:
        return
    values = torch.cat([wrappers.batch_first(e.value, level, len(rows)) for rows, e in blends])
    dtype = torch.promote_types(values.dtype, torch.float32)
    weights = [share / (1 - kept) for share in shares]
    mean = (values.movedim(0, -1) * torch.tensor(weights, dtype=dtype, device=values.device)).sum(
        -1
    )
    # As one blend, which the ledger of an outer call can take in its turn.
    captured.write(Tensor.lerp_, (target, mean.to(target.dtype), 1 - kept), {})
