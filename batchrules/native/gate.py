"""Deciding in C++ whether a call concerns any rule, so that the others never enter Python."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_void_p

from batchrules._torch import binary, dispatcher
from batchrules._torch.dispatcher import OpOverload
from batchrules.core.conditions import Check, Rows
from batchrules.core.signature import signature
from batchrules.native import plumbing

# Each argument has a bit in a word.
_MOST_ARGUMENTS = 64


class Gate:
    """Stands in front of an ``Override`` from the first ``admit`` that shuts a call out."""

    def __init__(self, op: OpOverload, parts: dispatcher.Parts | None) -> None:
        self._op, self._parts = op, parts
        self._address: int | None = None

    def admit(self, rows: Rows) -> None:
        """Let in only the calls that pass all the checks of one row."""
        functions = plumbing.functions()
        if functions is None:
            return
        lets_all_in = not all(rows)
        if self._address is None and not lets_all_in:
            self._address = self._open(functions)
        if self._address is not None:
            functions.set_condition(
                self._address, None if lets_all_in else _encoded(functions, rows)
            )

    def _open(self, functions: ctypes.CDLL) -> int | None:
        sig, name, parts = signature(self._op), self._op.name(), self._parts
        if parts is None or len(sig.names) > _MOST_ARGUMENTS:
            return None
        address = _gate(
            functions, name, parts.key, len(sig.names), sum(1 << i for i in sig.tensor_lists)
        )
        owner, *kernels = map(binary.held_by, (parts.library, parts.ours, parts.theirs))
        if not functions.open_gate(address, owner, name.encode(), *kernels):
            raise RuntimeError(f"PyTorch's dispatcher refused a kernel for {name}")
        return address


# What these two make is never freed, so each is made once.
@functools.cache
def _gate(functions: ctypes.CDLL, op_name: str, key: str, arity: int, tensor_lists: int) -> int:
    return functions.new_gate(arity, tensor_lists)


@functools.cache
def _encoded(functions: ctypes.CDLL, rows: Rows) -> int:
    """As ``Step`` is in gate.cpp."""
    words: list[int] = []
    for row in rows or ((Check("never"),),):
        for check in row:
            test = ctypes.cast(getattr(functions, f"only_{check.name}"), c_void_p).value
            words += [test or 0, check.slot, check.other, binary.code_of(check.number)]
        words += [0] * 4
    return functions.new_condition(plumbing.words([*words[:-1], 1]), len(words) // 4)
