"""Unbatched tensors that a run makes, such as ``torch.zeros(3)``.

One that a slice writes its own data into must be batched, and all its views with it. So the call
that made it is noted, and in the rerun its result is born batched.
"""

from __future__ import annotations

import os
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor

from batchrules._torch import wrappers
from batchrules.programs import calls
from batchrules.programs.calls import Args, Function, Kwargs
from batchrules.programs.run import Run, Site
from batchrules.programs.verdicts import Again, Loop

# The frames between a call in the program and a function mode.
_RELAYS = (
    wrappers.__file__,
    *(os.path.dirname(__file__), torch.overrides.__file__, torch._tensor.__file__),
    *(torch.nn.functional.__file__, torch.functional.__file__, torch._ops.__file__),
)
# Their results may lie in memory that is not PyTorch's, or belong to an earlier tensor.
_BORROWING = (torch.as_tensor, torch.asarray, torch.frombuffer)


def note(run: Run, result: Any, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """``result``, batched if the hints say so."""
    if isinstance(result, Tensor):
        return result if run.batches(result) else _note(run, result, func, args, kwargs)
    if type(result) is tuple and result and isinstance(result[0], Tensor):
        return tuple(note(run, item, func, args, kwargs) for item in result)
    return result


def _note(run: Run, made: Tensor, func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    memory = wrappers.memory_of(made)
    if func in (Tensor.detach, wrappers.data_of):  # Often the start of a graph of its own.
        site = run.detached[id(made)] = _site()
    elif any(wrappers.memory_of(x) == memory for x in calls.operands(args, kwargs)) or (
        func in _BORROWING and args and not isinstance(args[0], Tensor | list | tuple | int | float)
    ):
        return made
    else:
        site = run.fresh[memory] = _site()
    return run.per_slice(made) if site in run.hints.born_batched and run.is_open() else made


def _site() -> Site:
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_RELAYS) and frame.f_back:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def batch_from_birth(run: Run, site: Site, cause: str) -> NoReturn:
    if site in run.hints.born_batched:
        way_out = "Make that tensor from a mapped one, as in x.new_zeros(...)."
        run.drop(Loop(f"{cause}, and it cannot be batched from the start", way_out))
    run.hints.born_batched.add(site)
    run.drop(Again(cause))


def of_entries(data: Any, dtype: torch.dtype | None, device: Any) -> Tensor | None:
    """``torch.tensor(data)`` for nested lists of numbers and one-element tensors, without reading
    them. None if the data is of another kind."""

    def is_entry(item: Any) -> bool:
        return isinstance(item, int | float | complex) or (
            isinstance(item, Tensor) and item.numel() == 1
        )

    def leaves(item: Any) -> list[Any]:
        is_list = isinstance(item, list | tuple) and len(item) > 0
        return [leaf for inner in item for leaf in leaves(inner)] if is_list else [item]

    def build(item: Any) -> Tensor:
        if isinstance(item, list | tuple):
            return torch.stack([build(inner) for inner in item])
        if isinstance(item, Tensor):
            return item.detach().reshape(()).to(device, dtype)
        return torch.tensor(item, dtype=dtype, device=device)

    entries = leaves(data)
    if not all(map(is_entry, entries)):
        return None
    device = device or torch.get_default_device()
    if dtype is None:
        for entry in entries:
            own = (entry if isinstance(entry, Tensor) else torch.tensor(entry, device="cpu")).dtype
            dtype = torch.promote_types(dtype or own, own)
    return build(data)
