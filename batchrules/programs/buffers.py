"""A module that assigns a new tensor to its buffer, as in ``self.mean = 0.9 * self.mean + ...``.

The next slice would have to find that tensor there, and only the loop can do that.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from batchrules._torch import layers, wrappers
from batchrules.programs import writes
from batchrules.programs.run import open_runs
from batchrules.programs.verdicts import Loop

_WAY_OUT = "Update it in place, as with copy_ or lerp_."


def before_replacing(module: nn.Module, name: str, new: Tensor | None) -> None:
    runs, old = open_runs(), getattr(module, name, None)
    if not runs or not isinstance(old, Tensor) or new is None or new is old:
        return
    run = next((run for run in runs if writes.is_old(run, old)), None)
    if run and not _is_cache(old, new):
        run.drop(Loop(f"{type(module).__name__} replaces its buffer '{name}'", _WAY_OUT))


def _is_cache(old: Tensor, new: Tensor) -> bool:
    """A table that is made again, or longer, is the same whichever slice makes it."""
    if layers.batch_levels(new):
        return False
    with wrappers.unseen():
        old, new = wrappers.innermost(old), wrappers.innermost(new)
        return (old.shape, old.device) != (new.shape, new.device) or torch.equal(old, new)
