"""Loading the C++ that stands between the dispatcher and the rules."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int64, c_uint64, c_void_p
from typing import Any

from batchrules._torch import binary, support
from batchrules.native import library, recipe

# The results and the parameters of the functions in cpp/plumbing. Those of lowering.cpp take and
# return plain ints, and are called faster undeclared.
_TYPES = {
    "source_digest": (c_uint64,),
    "attach": (c_bool, c_void_p),
    "new_gate": (c_void_p, c_int64, c_uint64),
    "new_condition": (c_void_p, c_void_p, c_int64),
    "set_condition": (None, c_void_p, c_void_p),
    "open_gate": (c_bool, c_void_p, c_void_p, c_char_p, c_void_p, c_void_p),
}


def functions() -> ctypes.CDLL | None:
    loaded = _load()
    return None if isinstance(loaded, str) else loaded


def lowering() -> tuple[Any, Any, Any]:
    """The functions of lowering.cpp. Without the library there is never a ticket."""
    loaded = functions()
    return (loaded.next_ticket, loaded.lift, loaded.put_back) if loaded else (lambda: 0, None, None)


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
