"""Python values of batched tensors, in a run.

The ``branches`` rules would serve most of these too. Here the slices are grouped by the value that
Python gets, so ``int`` of 0.2 and of 0.7 agree, and no exception has to unwind through C++.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from batchrules._torch import layers
from batchrules.core import agreement
from batchrules.programs import batch_norm, errors, writes
from batchrules.programs.calls import Args, Function, Kwargs
from batchrules.programs.run import Run
from batchrules.programs.verdicts import Loop

_WAY_OUT = "keep the values in a tensor"


def _whole(number: float) -> float:
    return int(number) if math.isfinite(number) else number


# What to call the read, and the value that decides its result.
CONVERSIONS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "__bool__": ("bool()", bool),
    "__int__": ("int()", _whole),
    "__float__": ("float()", float),
    "item": (".item()", lambda number: number),
}


def to_number(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor, name = args[0], func.__name__
    if name == "__float__" and batch_norm.takes_count(run, tensor):
        return 1.0
    if not (_is_read_here(run, tensor) and tensor.numel() == 1) or tensor.is_complex():
        return writes.call(run, func, args, kwargs)
    what, convert = CONVERSIONS[name]
    numbers, sizes = agreement.table_of(tensor)
    for _ in range(tensor.dim()):
        numbers = [number for (number,) in numbers]
    value = agreement.common_value(what, agreement.Table([*map(convert, numbers)], sizes), _WAY_OUT)
    return int(value) if name == "__int__" else value


def to_list(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor = run.state.operand(run, args[0]) if run.hints.is_careful else args[0]
    if not (layers.batch_levels(tensor) and layers.has_values(tensor) and run.is_open()):
        return writes.call(run, func, args, kwargs)
    table = agreement.table_of(tensor)
    is_continuous = tensor.is_floating_point() or tensor.is_complex()
    if is_continuous and run.level in table.sizes and len(set(table.per_slice(run.level))) > 1:
        run.drop(Loop("tolist() gives each slice other numbers", errors.WAY_OUT))
    return agreement.common_value("tolist()", table, _WAY_OUT)


def _is_read_here(run: Run, tensor: Tensor) -> bool:
    return run.batches(tensor) and run.is_open() and layers.has_values(tensor)
