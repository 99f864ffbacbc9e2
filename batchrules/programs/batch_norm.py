"""Batch and instance norm in training, which update their running statistics as they go."""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._torch import wrappers
from batchrules.programs import ledger, writes
from batchrules.programs.calls import Args, Function, Kwargs
from batchrules.programs.run import Run

_STATISTICS = ("running_mean", "running_var")
_FUNCTIONAL = ("input", *_STATISTICS, "weight", "bias")
_NATIVE = ("input", "weight", "bias", *_STATISTICS)
PARAMETERS: dict[Function, tuple[str, ...]] = {
    F.batch_norm: (*_FUNCTIONAL, "training", "momentum", "eps"),
    F.instance_norm: (*_FUNCTIONAL, "use_input_stats", "momentum", "eps"),
    torch.batch_norm: (*_NATIVE, "training", "momentum", "eps", "cudnn_enabled"),
    torch.native_batch_norm: (*_NATIVE, "training", "momentum", "eps"),
    torch.instance_norm: (*_NATIVE, "use_input_stats", "momentum", "eps", "cudnn_enabled"),
}


def normalize(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    named = dict(zip(PARAMETERS[func], args, strict=False)) | kwargs
    running = {name: named[name] for name in _STATISTICS if named.get(name) is not None}
    if not (running and named.get("training", named.get("use_input_stats")) and run.is_open()):
        return writes.call(run, func, args, kwargs)
    if not any(writes.is_old(run, statistic) for statistic in running.values()):
        return writes.write(run, func, args, kwargs, list(running.values()))
    writes.require_care(run)
    counter, run.cumulative = run.cumulative, None
    # With a momentum of 1, zeros become each slice's own statistics.
    x = writes.call(run, Tensor.detach, (named["input"],), {})
    own = {name: x.new_zeros(old.shape, dtype=old.dtype) for name, old in running.items()}
    result = writes.call(run, func, (), {**named, **own, "momentum": 1.0})
    for name, old in running.items() if x.numel() else ():
        entry = ledger.blend(run, own[name], named["momentum"] if counter is None else counter)
        if entry and writes.is_old(run, old) and writes.uses_ledger(run, old):
            ledger.enter(run, old, entry)
            continue
        if counter is not None:
            run.state.operand(run, counter)  # It has been read after all.
        with torch.no_grad():
            writes.write(run, Tensor.lerp_, (old, own[name], named["momentum"]), {})
    return result


def takes_count(run: Run, tensor: Tensor) -> bool:
    """With ``momentum=None`` the module reads its counter, only to pass on 1 over it."""
    if run.page and wrappers.memory_of(tensor) in run.page and _is_module_reading(tensor):
        run.cumulative = tensor
        return True
    return False


def _is_module_reading(counter: Tensor) -> bool:
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    module = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
    return getattr(module, "momentum", 0) is None and counter is getattr(
        module, "num_batches_tracked", None
    )
