"""Installing: keeps PyTorch's dispatcher in step with the registry."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchrules import native
from batchrules._torch import compile_caches, contiguity, cudnn, dispatcher, support
from batchrules._torch.dispatcher import OpOverload
from batchrules.core import empty_batch, kernels, older_vmap, registry, subscripts, zero_tangents
from batchrules.core.conditions import ALWAYS
from batchrules.core.ops import OpLike, overloads, suggest
from batchrules.core.registry import Declaration, Entry, Kind
from batchrules.native.gate import Gate

_KERNELS = {
    "rule": (dispatcher.RULE_KEY, kernels.rule_kernel),
    "rewrite": (dispatcher.REWRITE_KEY, kernels.rewrite_kernel),
}


@dataclass(frozen=True, eq=False)
class _Request:
    """One call of ``install`` or ``installed``."""

    excluded: frozenset[str | OpOverload]
    scoped: bool


class _Connection:
    """Our one kernel for an op and a kind. Rules stack in ``entries``, not in the dispatcher."""

    def __init__(self, op: OpOverload, kind: Kind) -> None:
        key, make_kernel = _KERNELS[kind]
        self.stack = kernels.Stack()
        self.override = dispatcher.Override(op, key, functools.partial(make_kernel, op, self.stack))
        self.gate = Gate(op, self.override.parts)

    def serve(self, entries: list[Entry]) -> None:
        """A user's ``register_vmap`` rule comes before the library's, as a user's rule does."""
        yields = self.override.covers_register_vmap
        served = tuple(e for e in entries if not (yields and e.is_ours))
        self.stack.serve(served)
        self.gate.admit(tuple(row for e in served for row in (e.when.rows if e.when else ALWAYS)))

    def close(self) -> None:
        self.stack.serve(())
        self.override.remove()


# The newest request that still stands decides what is excluded.
_requests: list[_Request] = []
_connections: dict[tuple[OpOverload, Kind], _Connection] = {}
_tripwires: dict[str, dispatcher.Tripwire] = {}
# Called when nothing is installed any more, to remove kernels that live as long as the rules.
on_uninstall: list[Callable[[], None]] = []


def install(exclude: Iterable[OpLike] = ()) -> None:
    """Make ``torch.func`` use the registered rules, in every thread.

    ``exclude`` takes ops, op names and family names to leave to PyTorch. A later call
    replaces an earlier one's ``exclude``.
    """
    _request(exclude, scoped=False)


def uninstall() -> None:
    """Leave the dispatcher as it was before ``install``. Rules stay registered."""
    with registry.lock:
        _apply([])


def installed(exclude: Iterable[OpLike] | Callable[..., Any] = ()) -> Any:
    """Install for a ``with`` block or a decorated function, then go back to how things were."""
    is_op = isinstance(dispatcher.as_op(exclude), OpOverload | dispatcher.OpOverloadPacket)
    if callable(exclude) and not is_op:  # As a decorator, without parentheses.
        return _installed(())(exclude)
    return _installed(exclude)


@contextlib.contextmanager
def _installed(exclude: Any) -> Iterator[None]:
    request = _request(exclude, scoped=True)
    try:
        yield
    finally:
        with registry.lock:
            _apply([other for other in _requests if other is not request])


def is_installed() -> bool:
    return bool(_requests)


def install_unless_installed() -> None:
    with registry.lock:
        if not _requests:
            install()


def active_entries() -> list[Entry]:
    """The rules and rewrites now in force, each op's in the order tried."""
    with registry.lock:
        return [entry for c in _connections.values() for entry in c.stack.entries]


def falls_back(op: OpOverload) -> bool:
    """Whether PyTorch loops over the batch for ``op`` when no rule of ours answers."""
    connection = _connections.get((op, "rule"))
    if connection is not None:
        return connection.override.covers_fallback
    return not dispatcher.has_batching_kernel(op)


def _request(exclude: Iterable[OpLike], scoped: bool) -> _Request:
    support.require_supported()
    with registry.lock, registry.collector_paused():
        registry.load_families()
        request = _Request(_resolve(exclude), scoped)
        _apply([*(other for other in _requests if scoped or other.scoped), request])
    return request


def _resolve(exclude: Iterable[OpLike]) -> frozenset[str | OpOverload]:
    families = registry.families()
    awaited = [name for declaration in registry.declarations() for name in declaration.awaited]
    found: set[str | OpOverload] = set()
    for item in [exclude] if isinstance(exclude, str) or callable(exclude) else exclude:
        meant = {*overloads(item), *([item] if item in (*families, *awaited) else [])}
        if not meant:
            raise ValueError(
                f"cannot exclude {item!r}: it is no op and no family.{suggest(str(item), families)}"
                f" The families are {', '.join(families)}."
            )
        found |= meant
    return frozenset(found)


def _apply(requests: list[_Request], keeps_graphs: bool = False) -> None:
    """Connect what ``requests`` ask for: all of it, or nothing if a step fails."""
    excluded = requests[-1].excluded if requests else frozenset()
    chosen = [d for d in registry.declarations() if requests and d.family not in excluded]
    wanted: dict[tuple[OpOverload, Kind], list[Entry]] = {}
    for entry in (entry for declaration in chosen for entry in declaration.entries):
        can_hold = entry.when is None or entry.when.rows
        if can_hold and not _is_excluded(entry.op, excluded):
            wanted.setdefault((entry.op, entry.kind), []).append(entry)
    awaited = [(name, d) for d in chosen for name in d.awaited if name not in excluded]
    names = {name for name, _ in awaited}

    before = set(active_entries()), set(_tripwires)
    for name in _tripwires.keys() - names:  # First, or a rewrite would hand calls on to it.
        _tripwires.pop(name).remove()
    _connect([slot for slot in wanted if slot not in _connections])
    for slot in [slot for slot in _connections if slot not in wanted]:
        _connections.pop(slot).close()
    for slot, entries in wanted.items():
        _connections[slot].serve(entries)
    for name in names - _tripwires.keys():
        _tripwires[name] = dispatcher.Tripwire(name, _serve_new_ops)
    empty_batch.serve_scalars(bool(requests) and "empty_batches" not in excluded)
    zero_tangents.serve(bool(requests) and zero_tangents.FAMILY not in excluded)
    contiguity.answer_for_channels_last(bool(requests) and "memory_format" not in excluded)
    cudnn.refuse_wrappers(bool(requests) and "recurrent" not in excluded)
    subscripts.serve(bool(requests) and excluded.isdisjoint(subscripts.FAMILIES))
    if requests and older_vmap.FAMILY not in excluded:
        spared = (item if isinstance(item, str) else item.name() for item in excluded)
        older_vmap.serve({op.name() for op, _ in wanted} | names, spared)
    else:
        older_vmap.serve_nothing()
    _requests[:] = requests
    for callback in () if requests else on_uninstall:
        callback()

    after = active_entries()
    if (set(after), names) != before and not keeps_graphs:
        served = [(entry.op.name(), entry) for entry in after]
        compile_caches.invalidate(_fingerprint([*served, *awaited]) if after or names else None)


def _is_excluded(op: OpOverload, excluded: frozenset[str | OpOverload]) -> bool:
    """An op that was excluded before it was defined goes by its name."""
    return bool(excluded) and not excluded.isdisjoint((op, op.name(), op.name().partition(".")[0]))


def _serve_new_ops() -> None:
    """No compiled graph holds an op that has yet to run, and one may be in the making."""
    with registry.lock:
        try:
            registry.adopt_new_ops()
        finally:
            _apply(list(_requests), keeps_graphs=True)


def _connect(slots: list[tuple[OpOverload, Kind]]) -> None:
    if not slots:
        return
    with dispatcher.overriding(), contextlib.ExitStack() as undo:
        made = {}
        for slot in slots:
            made[slot] = _Connection(*slot)
            undo.callback(made[slot].override.remove)
        undo.pop_all()
    _connections.update(made)


def _fingerprint(served: list[tuple[str, Entry | Declaration]]) -> str:
    """Our rules are known by the package's files. A user's may depend on anything, so each
    registration counts as new."""
    names = [f"{op} {by.kind} {by.family if by.is_ours else by.token}" for op, by in served]
    names.append(native.status())
    return hashlib.sha256(_package_digest() + "\n".join(sorted(names)).encode()).hexdigest()[:16]


@functools.cache
def _package_digest() -> bytes:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()


def _follow_registry() -> None:
    if _requests:
        _apply(list(_requests))


registry.listeners.append(_follow_registry)
