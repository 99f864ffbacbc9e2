"""Naming ops: from what a user writes to the dispatcher's overloads."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from typing import Any

import torch

from batchrules._torch import dispatcher
from batchrules._torch.dispatcher import OpOverload, OpOverloadPacket
from batchrules.core.signature import signature

# An overload, a packet of overloads, a ``torch.library.custom_op`` function, or a name.
OpLike = Any


class _Absent:
    """Stands for an op that the running torch lacks, and for its overloads."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, overload: str) -> _Absent:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"torch {torch.__version__} has no op aten::{self._name}")


class _Aten:
    """``torch.ops.aten``, except that naming an absent op is no error: its rule is skipped."""

    def __getattr__(self, name: str) -> Any:
        op = getattr(torch.ops.aten, name, None) or _Absent(name)
        setattr(self, name, op)
        return op


aten: Any = _Aten()


def overloads(target: OpLike) -> list[OpOverload]:
    """The overloads that ``target`` names; none if the running torch lacks it.

    A packet stands for its overloads that take a tensor, without the ``out=`` forms.
    """
    target = _look_up(target) if isinstance(target, str) else dispatcher.as_op(target)
    if target is None or isinstance(target, _Absent):
        return []
    if isinstance(target, OpOverload):
        return [target] if dispatcher.is_dispatched(target) else []
    if isinstance(target, OpOverloadPacket):
        every = (getattr(target, name) for name in target.overloads())
        return [op for op in every if dispatcher.is_dispatched(op) and signature(op).is_batchable]
    raise TypeError(
        f"expected an op, such as torch.ops.aten.cumsum or 'aten::cumsum', but got {target!r}"
    )


def is_absent(target: OpLike) -> bool:
    """Whether ``target`` came from ``aten``, and the running torch lacks it."""
    return isinstance(target, _Absent)


def foreign_name(target: OpLike) -> str | None:
    """The dispatcher's name for "mylib::op" or "mylib::op.overload", whether or not it exists."""
    is_foreign = isinstance(target, str) and re.fullmatch(r"(?!aten::)\w+::\w+(\.\w+)?", target)
    return target if is_foreign else None


def short_name(name: str) -> str:
    return name.removeprefix("torch.ops.").removeprefix("aten::").removeprefix("aten.")


def suggest(name: str, others: Iterable[str] = ()) -> str:
    """A sentence that offers op names, and ``others``, near a misspelt one; or ""."""
    known = set(map(short_name, dispatcher.all_op_names())).union(others)
    near = difflib.get_close_matches(short_name(name), known)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def _look_up(name: str) -> object:
    """Takes "cumsum", "add.Tensor", "aten::add.Tensor", "aten.add.Tensor" and "mylib::op"."""
    parts = name.removeprefix("torch.ops.").replace("::", ".").split(".")
    if "::" not in name and hasattr(torch.ops.aten, parts[0]):
        parts.insert(0, "aten")
    if len(parts) not in (2, 3) or not all(part.isidentifier() for part in parts):
        return None
    found: object = torch.ops
    for part in parts:
        found = getattr(found, part, None)
    return found if isinstance(found, OpOverload | OpOverloadPacket) else None
