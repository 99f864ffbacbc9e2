"""Deciding in C++ whether a call concerns any rule, so that the others never enter Python."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int64, c_uint64, c_void_p

from batchrules._torch import binary, dispatcher, support
from batchrules._torch.dispatcher import OpOverload
from batchrules.core.conditions import Check, Rows
from batchrules.core.signature import signature
from batchrules.native import library, recipe
from batchrules.native.library import Unavailable

# Each argument has a bit in a word.
_MOST_ARGUMENTS = 64
# The results and the parameters of the functions in cpp/gate/gate.cpp.
_TYPES = {
    "source_digest": (c_uint64,),
    "attach": (None, c_void_p),
    "new_gate": (c_void_p, c_int64, c_uint64),
    "new_condition": (c_void_p, c_void_p, c_int64),
    "set_condition": (None, c_void_p, c_void_p),
    "open_gate": (c_bool, c_void_p, c_void_p, c_char_p, c_void_p, c_void_p),
}


class Gate:
    """Stands in front of an ``Override`` from the first ``admit`` that shuts a call out."""

    def __init__(self, op: OpOverload, override: dispatcher.Override) -> None:
        self._op, self._override = op, override
        self._address: int | None = None

    def admit(self, rows: Rows) -> None:
        """Let in only the calls that pass all the checks of one row."""
        functions = _functions()
        if isinstance(functions, Unavailable):
            return
        lets_all_in = not all(rows)
        if self._address is None and not lets_all_in:
            self._address = self._open(functions)
        if self._address is not None:
            functions.set_condition(self._address, None if lets_all_in else _encoded(rows))

    def _open(self, functions: ctypes.CDLL) -> int | None:
        sig, name, parts = signature(self._op), self._op.name(), self._override.parts
        if parts is None or len(sig.names) > _MOST_ARGUMENTS:
            return None
        address = _gate(name, parts.key, len(sig.names), sum(1 << i for i in sig.tensor_lists))
        owner, *kernels = map(binary.held_by, (parts.library, parts.ours, parts.theirs))
        if not functions.open_gate(address, owner, name.encode(), *kernels):
            raise RuntimeError(f"PyTorch's dispatcher refused a kernel for {name}")
        return address


def problem() -> str | None:
    """Why Python has to decide, if it has to."""
    functions = _functions()
    return str(functions) if isinstance(functions, Unavailable) else None


@functools.cache
def _functions() -> ctypes.CDLL | Unavailable:
    path = library.directory() / "gate.abi3.so"
    if library.is_switched_off():
        return Unavailable(f"{library.SWITCH} turns the C++ gate off")
    if not path.exists():
        return Unavailable("the C++ gate was not built")
    if support.RELEASE > support.NEWEST_TESTED:
        return Unavailable("the C++ gate was not tested on this torch")
    try:
        # With the GIL held, as for any change to the dispatcher from Python.
        functions = ctypes.PyDLL(str(path))
        for name, (result, *parameters) in _TYPES.items():
            function = getattr(functions, name)
            function.restype, function.argtypes = result, parameters
        if functions.source_digest() != recipe.source_digest(recipe.GATE):
            return Unavailable("the C++ gate was built from other sources; install again")
        functions.attach(_words(binary.describe()))
    except (OSError, AttributeError, ValueError) as error:
        return Unavailable(f"the C++ gate does not load: {error}")
    return functions


# What these two make is never freed, so each is made once.
@functools.cache
def _gate(op_name: str, key: str, arity: int, tensor_lists: int) -> int:
    return _loaded().new_gate(arity, tensor_lists)


@functools.cache
def _encoded(rows: Rows) -> int:
    """As ``Step`` is in gate.cpp."""
    words: list[int] = []
    for row in rows or ((Check("never"),),):
        for check in row:
            test = ctypes.cast(getattr(_loaded(), f"only_{check.name}"), c_void_p).value
            words += [test or 0, check.slot, check.other, binary.code_of(check.number)]
        words += [0] * 4
    return _loaded().new_condition(_words([*words[:-1], 1]), len(words) // 4)


def _loaded() -> ctypes.CDLL:
    functions = _functions()
    assert not isinstance(functions, Unavailable)
    return functions


def _words(numbers: Sequence[int]) -> ctypes.Array[c_uint64]:
    return (c_uint64 * len(numbers))(*numbers)
