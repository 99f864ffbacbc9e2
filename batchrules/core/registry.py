"""The table from ops to their rules and rewrites."""

from __future__ import annotations

import functools
import gc
import importlib
import inspect
import pkgutil
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from batchrules._torch import support
from batchrules._torch.dispatcher import OpOverload
from batchrules.core.ops import OpLike, overloads, suggest
from batchrules.core.signature import signature

Kind = Literal["rule", "rewrite"]
Function = Callable[..., Any]

_FAMILIES = "batchrules.rules"

# Guards the table and everything that follows from it.
lock = threading.RLock()
listeners: list[Callable[[], None]] = []
_entries: list[Entry] = []


@dataclass(frozen=True, eq=False)
class Entry:
    """One function serving one overload."""

    op: OpOverload
    kind: Kind
    function: Function
    # The module of ``batchrules.rules`` that registered it; None for a user's.
    family: str | None
    # By default an empty batch is shown to a rule as one slice of zeros.
    takes_empty_batch: bool = False
    # A quick test of whether a call concerns the function at all; see ``rule_for_each``.
    when: Function | None = None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def name(self) -> str:
        function = self.function
        while isinstance(function, functools.partial):
            function = function.func
        return getattr(function, "__name__", repr(function))

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r} for {self.op.name()}"


class Registration:
    """What ``@rule`` and ``@rewrite`` return: still the function, and a way to remove it."""

    def __init__(self, function: Function, added: list[Entry]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._added = function, added
        if isinstance(function, Registration):  # Stacked decorators are removed together.
            self._function, self._added = function._function, function._added + added

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def remove(self) -> None:
        """Hand the ops back to what served them before. Removing twice is harmless."""
        with lock:
            _entries[:] = [entry for entry in _entries if entry not in self._added]
            _notify()


def rule(*ops: OpLike) -> Callable[[Function], Registration]:
    """Register how to compute ``ops`` for a whole batch.

    The function takes the op's arguments, defaults filled in, with a ``Batched`` for each
    tensor, and returns a ``Batched`` for each tensor result. It runs when vmap batches at least
    one argument. Returning ``NotImplemented`` hands the call to what served the op before.
    """
    return _decorator("rule", ops)


def rewrite(*ops: OpLike) -> Callable[[Function], Registration]:
    """Register how to compute ``ops`` for one sample, in other ops.

    The function takes and returns ordinary tensors. It runs under every ``torch.func``
    transform, before ``grad`` decomposes the op. Returning ``NotImplemented``, or calling the
    op again, hands the call to what served the op before.
    """
    return _decorator("rewrite", ops)


def rule_for_each(
    *ops: OpLike, takes_empty_batch: bool = False, when: Function | None = None
) -> Callable[[Function], Any]:
    """Like ``rule``, for a function that takes the overload being served as its first argument.

    ``when`` is for the rare case of a common op. It gets the call as dispatched, with per-sample
    tensors and without defaults. If it says no, the call skips the plumbing and most of its cost.
    """
    return _decorator("rule", ops, pass_op=True, takes_empty_batch=takes_empty_batch, when=when)


def rewrite_for_each(*ops: OpLike, when: Function | None = None) -> Callable[[Function], Any]:
    """Like ``rewrite``, for a function that takes the overload first. See ``rule_for_each``."""
    return _decorator("rewrite", ops, pass_op=True, when=when)


def entries() -> list[Entry]:
    """Everything registered, in the order tried: users' before ours, newest first."""
    with lock:
        # By family, so that the order does not depend on which one was imported first.
        return sorted(_entries, key=lambda entry: (entry.family is None, entry.family or ""))[::-1]


def families() -> list[str]:
    modules = pkgutil.iter_modules(importlib.import_module(_FAMILIES).__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


@functools.cache
def load_families() -> None:
    # Nothing made here is garbage, and one full collection over torch's objects takes 0.1 s.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        for family in families():
            importlib.import_module(f"{_FAMILIES}.{family}")
    finally:
        if was_collecting:
            gc.enable()


def _decorator(
    kind: Kind, targets: tuple[OpLike, ...], pass_op: bool = False, **options: Any
) -> Callable[[Function], Registration]:
    family = _family_being_imported()
    if not targets and family is None:
        raise TypeError(f"{kind}() needs at least one op, as in @{kind}(torch.ops.aten.cumsum)")
    groups = [overloads(target) for target in targets]
    for target, group in zip(targets, groups, strict=True):
        if not group and family is None:
            raise ValueError(f"there is no op {str(target)!r} to batch.{suggest(str(target))}")

    def register(function: Function) -> Registration:
        plain = function._function if isinstance(function, Registration) else function
        parameters = _parameters(functools.partial(plain, None) if pass_op else plain)
        added = []
        for group in filter(None, groups):
            bound = [(op, functools.partial(plain, op) if pass_op else plain) for op in group]
            added += _fitting(
                [Entry(op, kind, f, family, **options) for op, f in bound], parameters
            )
        with lock:
            if family is None:
                _forget_redefined([entry.op for entry in added])
            _entries.extend(added)
            _notify()
        return Registration(function, added)

    return register


def _forget_redefined(ops: list[OpOverload]) -> None:
    """Running a notebook's cell again defines its op anew, and the old op's rules go with it."""
    current = {op.name(): op for op in ops}
    kept = [entry for entry in _entries if current.get(entry.op.name(), entry.op) is entry.op]
    if len(kept) < len(_entries):
        _entries[:] = kept
        _notify()


def _parameters(function: Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function, follow_wrapped=False)
    except ValueError:  # A built-in function may not say what it takes.
        return None


def _fitting(candidates: list[Entry], parameters: inspect.Signature | None) -> list[Entry]:
    """Of the overloads of one op, those whose arguments the function takes."""
    misfits = [parameters and signature(entry.op).misfit(parameters) for entry in candidates]
    fitting = [entry for entry, misfit in zip(candidates, misfits, strict=True) if not misfit]
    first = candidates[0]
    # An untested torch may have changed the schema; the op is then left to it.
    if not fitting and (first.family is None or support.RELEASE <= support.NEWEST_TESTED):
        raise TypeError(
            f"the parameters of {first.kind} {first.name!r} do not fit "
            f"{signature(first.op).text}: {misfits[0]}. Every argument is passed, defaults too."
        )
    return fitting


def _family_being_imported() -> str | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else ""
    prefix = _FAMILIES + "."
    return module.removeprefix(prefix).split(".")[0] if module.startswith(prefix) else None


def _notify() -> None:
    for listener in listeners:
        listener()
