"""Loading the C++ that stands between the dispatcher and the rules."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_int64, c_uint64, c_void_p, py_object
from typing import Any, NamedTuple

from torch import Tensor

from batchrules._torch import binary, layers, support
from batchrules.core.batched import Batched
from batchrules.native import library, recipe


class Steps(NamedTuple):
    """What each call of a rule goes through. See wrappers.cpp and lowering.cpp."""

    operand: Callable[[Tensor, int], Batched]
    wrap: Callable[[Tensor, int, int], Tensor]
    next_ticket: Callable[[], int]
    lift: Any
    put_back: Any


# The results and the parameters of the functions in cpp/plumbing.
_TYPES = {
    "source_digest": (c_uint64,),
    "attach": (c_bool, c_void_p),
    "new_gate": (c_void_p, c_int64, c_uint64),
    "new_condition": (c_void_p, c_void_p, c_int64),
    "set_condition": (None, c_void_p, c_void_p),
    "open_gate": (c_bool, c_void_p, c_void_p, c_char_p, c_void_p, c_void_p),
    **{f"new_{name}": (py_object, py_object) for name in Steps._fields},
}


def functions() -> ctypes.CDLL | None:
    loaded = _load()
    return None if isinstance(loaded, str) else loaded


def _operand(tensor: Tensor, level: int) -> Batched:
    return Batched(*layers.unwrap(tensor, level))


# Without a ticket, nothing is lifted this way.
IN_PYTHON = Steps(_operand, layers.wrap, lambda: 0, None, None)


def steps() -> Steps:
    loaded = functions()
    return IN_PYTHON if loaded is None else _steps_of(loaded)


@functools.cache
def _steps_of(loaded: ctypes.CDLL) -> Steps:
    held = (Tensor, Batched, "value", "dim", "batch_size")  # After the twin, as ``Held`` has it.
    makers = (getattr(loaded, f"new_{name}") for name in Steps._fields)
    return Steps(*(make((twin, *held)) for make, twin in zip(makers, IN_PYTHON, strict=True)))


def status() -> str:
    loaded = _load()
    return f"Python ({loaded})" if isinstance(loaded, str) else "C++"


def words(numbers: Sequence[int]) -> ctypes.Array[c_uint64]:
    return (c_uint64 * len(numbers))(*numbers)


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    path = library.directory() / "plumbing.abi3.so"
    if library.is_switched_off():
        return f"{library.SWITCH} turns the C++ off"
    if not path.exists():
        return "the C++ was not built"
    if support.RELEASE > support.NEWEST_TESTED:  # A changed layout would crash, and not raise.
        return "the C++ was not tested on this torch"
    try:
        loaded = ctypes.PyDLL(str(path))  # Its calls keep the GIL.
        for name, (result, *parameters) in _TYPES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, parameters
        if loaded.source_digest() != recipe.source_digest(recipe.PLUMBING):
            return "the C++ was built from other sources; install again"
        if not loaded.attach(words(binary.describe())):
            return "the C++ does not fit this torch"
    except (OSError, AttributeError, ValueError) as error:
        return f"the C++ does not load: {error}"
    return loaded
