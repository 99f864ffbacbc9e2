"""The table from ops to their rules and rewrites."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import inspect
import os
import pkgutil
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from batchrules._torch import dispatcher, support
from batchrules._torch.dispatcher import OpOverload
from batchrules.core.conditions import Bound, When, bound
from batchrules.core.ops import OpLike, foreign_name, is_absent, overloads, suggest
from batchrules.core.signature import signature
from batchrules.families import FAMILIES

Kind = Literal["rule", "rewrite"]
Function = Callable[..., Any]

_RANKS = {family: rank for rank, family in enumerate(FAMILIES)}

# Guards the table and everything that follows from it.
lock = threading.RLock()
listeners: list[Callable[[], None]] = []

# A child must not inherit a half-made change, nor a lock held by a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


@dataclass(eq=False)
class Declaration:
    """One use of a decorator: a function, how to call it, and the ops that it has come to serve."""

    kind: Kind
    function: Function
    family: str | None = None
    with_op: bool = False
    when: When | None = None
    takes_empty_batch: bool = False
    # Why a family's rule takes the place of PyTorch's own. Without a reason, it yields.
    replaces: str | None = None
    entries: list[Entry] = field(default_factory=list)
    # The names of those of its ops that are not defined yet.
    awaited: list[str] = field(default_factory=list)
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def is_ours(self) -> bool:
        return self.family in _RANKS


@dataclass(frozen=True, eq=False)
class Entry:
    """One function serving one overload."""

    op: OpOverload
    kind: Kind
    function: Function
    family: str | None
    # By default an empty batch is shown to a rule as one slice of zeros.
    takes_empty_batch: bool
    # A quick test of whether a call concerns the function at all.
    when: Bound | None
    # The declared reason, if PyTorch has a rule for this overload.
    replaces: str | None
    token: str

    @property
    def is_ours(self) -> bool:
        return self.family in _RANKS

    @property
    def name(self) -> str:
        function = self.function
        while isinstance(function, functools.partial):
            function = function.func
        return getattr(function, "__name__", repr(function))

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r} for {self.op.name()}"


_declarations: list[Declaration] = []


class Registration:
    """What ``@rule`` and ``@rewrite`` return: still the function, and a way to remove it."""

    def __init__(self, function: Function, declaration: Declaration) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._declarations = declaration.function, [declaration]
        if isinstance(function, Registration):  # Stacked decorators are removed together.
            self._declarations += function._declarations

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def remove(self) -> None:
        """Hand the ops back to what served them before. Removing twice is harmless."""
        remove(self._declarations)


Decorator = Callable[[Function], Registration]


def rule(
    *ops: OpLike,
    with_op: bool = False,
    when: When | None = None,
    takes_empty_batch: bool = False,
) -> Decorator:
    """Register how to compute ``ops`` for a whole batch, ahead of any rule that they have.

    The function takes the op's arguments, defaults filled in, with a ``Batched`` for each
    tensor, and returns a ``Batched`` for each tensor result. It runs when vmap batches at least
    one argument. Returning ``NotImplemented`` hands the call to what served the op before.

    ``with_op`` passes the overload being served as a first argument. ``when`` gets the call as
    dispatched, with per-sample tensors and without defaults; if it says no, the call skips the
    function and most of the cost of reaching it. It may also be a condition from
    ``authoring.only``. With ``takes_empty_batch``, a batch of no slices arrives as it is, and not
    as one slice of zeros.
    """
    return decorator("rule", ops, with_op=with_op, when=when, takes_empty_batch=takes_empty_batch)


def rewrite(*ops: OpLike, with_op: bool = False, when: When | None = None) -> Decorator:
    """Register how to compute ``ops`` for one sample, in other ops.

    The function takes and returns ordinary tensors. It runs under every ``torch.func``
    transform, before ``grad`` decomposes the op. Returning ``NotImplemented``, or calling the
    op again, hands the call to what served the op before. The options are those of ``rule``.
    """
    return decorator("rewrite", ops, with_op=with_op, when=when)


def decorator(
    kind: Kind, targets: tuple[OpLike, ...], family: str | None = None, **options: Any
) -> Decorator:
    if not targets and family is None:
        raise TypeError(f"{kind}() needs at least one op, as in @{kind}(torch.ops.aten.cumsum)")
    groups = [overloads(target) for target in targets]
    missing = (t for t, group in zip(targets, groups, strict=True) if not (group or is_absent(t)))
    awaited = [_name_to_await(target, family) for target in missing]

    def register(function: Function) -> Registration:
        plain = function._function if isinstance(function, Registration) else function
        declaration = Declaration(kind, plain, family, awaited=list(awaited), **options)
        with lock:
            for group in groups:
                declaration.entries += _entries_for(declaration, group)
            _forget_redefined([entry.op for entry in declaration.entries])
            _declarations.append(declaration)
            _notify()
        return Registration(function, declaration)

    return register


def remove(gone: Iterable[Declaration]) -> None:
    with lock:
        unwanted = set(gone)
        _declarations[:] = [other for other in _declarations if other not in unwanted]
        _notify()


def declarations() -> list[Declaration]:
    """In the order tried: users' first, then ours as ``FAMILIES`` lists them; newest first."""
    with lock:
        newest_first = _declarations[::-1]
    return sorted(newest_first, key=lambda d: _RANKS.get(d.family or "", -1))


def entries() -> list[Entry]:
    """Everything registered for ops that exist, in the order tried."""
    return [entry for declaration in declarations() for entry in declaration.entries]


def families() -> list[str]:
    """Ours, and those that users have registered something in."""
    return sorted({*FAMILIES, *(d.family for d in declarations() if d.family)})


def load_families() -> None:
    """Register the library's rules, also for the ops that have been defined since the last call."""
    with lock:
        _import_rules()
        if adopt_new_ops():
            _notify()


def adopt_new_ops() -> bool:
    """Make entries for the awaited ops that now exist, and say whether there were any."""
    with lock:
        found = [(d, name) for d in _declarations for name in d.awaited if overloads(name)]
        for declaration, name in found:
            declaration.awaited.remove(name)
            declaration.entries += _entries_for(declaration, overloads(name))
    return bool(found)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """So many new objects, none of them garbage, would set off a pass over torch's whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _import_rules() -> None:
    package = importlib.import_module("batchrules.rules")
    with collector_paused():
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)


def _name_to_await(target: OpLike, family: str | None) -> str:
    """Outside a family, a name that a loaded library lacks is taken for a slip of the pen."""
    name = foreign_name(target)
    if name is None or (family is None and dispatcher.has_ops(name.partition("::")[0])):
        raise ValueError(f"there is no op {str(target)!r} to batch.{suggest(str(target))}")
    return name


def _entries_for(declaration: Declaration, ops: list[OpOverload]) -> list[Entry]:
    """For the overloads of one op, of which the function need fit only one."""
    d = declaration
    yields = d.kind == "rule" and d.family is not None and d.replaces is None
    candidates = [
        Entry(
            op,
            d.kind,
            functools.partial(d.function, op) if d.with_op else d.function,
            d.family,
            d.takes_empty_batch,
            None if d.when is None else bound(d.when, signature(op)),
            d.replaces if d.replaces and dispatcher.has_own_rule(op) else None,
            d.token,
        )
        for op in ops
        if not (yields and dispatcher.has_own_rule(op))
    ]
    return _fitting(candidates) if candidates else []


def _fitting(candidates: list[Entry]) -> list[Entry]:
    first = candidates[0]
    try:
        parameters = inspect.signature(first.function, follow_wrapped=False)
    except ValueError:  # A built-in function may not say what it takes.
        return candidates
    misfits = [signature(entry.op).misfit(parameters) for entry in candidates]
    fitting = [entry for entry, misfit in zip(candidates, misfits, strict=True) if not misfit]
    # An untested torch may have changed the schema; the op is then left to it.
    if not fitting and not (first.is_ours and support.RELEASE > support.NEWEST_TESTED):
        raise TypeError(
            f"the parameters of {first.kind} {first.name!r} do not fit "
            f"{signature(first.op).text}: {misfits[0]}. Every argument is passed, defaults too."
        )
    return fitting


def _forget_redefined(ops: list[OpOverload]) -> None:
    """Running a notebook's cell again defines its op anew, and the old op's rules go with it."""
    current = {op.name(): op for op in ops if op.namespace != "aten"}
    stale = [e for e in entries() if current.get(e.op.name(), e.op) is not e.op] if current else []
    if stale:
        for declaration in _declarations:
            declaration.entries = [entry for entry in declaration.entries if entry not in stale]
        _notify()


def _notify() -> None:
    for listener in listeners:
        listener()
