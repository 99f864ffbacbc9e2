"""Reading and changing the dispatcher's table of kernels."""

from __future__ import annotations

import collections
import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket

from batchrules._torch import layers

__all__ = ["OpOverload", "OpOverloadPacket"]

_C: Any = torch._C

RULE_KEY = "FuncTorchBatched"
AHEAD_OF_RULES_KEY = "FuncTorchVmapMode"
BEHIND_RULES_KEY = "FuncTorchDynamicLayerBackMode"
REWRITE_KEY = "FuncTorchDynamicLayerFrontMode"

Kernel = Callable[..., Any]

# Dispatch takes no lock, so another thread may be entering a kernel as it is removed.
# The latest removed kernels are kept alive for it.
_retired: collections.deque[Any] = collections.deque(maxlen=8192)

# The ops whose only batching kernel is an ``Override``.
_lacking_own_rule: set[OpOverload] = set()
# The names that the dispatcher knows from a ``Tripwire``, if from nothing else.
_tripwired: set[str] = set()


class Parts(NamedTuple):
    """What it takes to put a C++ kernel in front of an ``Override``, for as long as that stands."""

    key: str
    library: Any
    ours: Any
    theirs: Any


class Override:
    """A Python kernel on top of what served an op at one key, until ``remove``."""

    def __init__(self, op: OpOverload, key: str, make_kernel: Callable[[Kernel], Kernel]) -> None:
        """``make_kernel`` gets the earlier kernel. Both take the key set, then the arguments."""
        self.covers_fallback = not has_own_rule(op)
        previous = torch.library.get_kernel(op, key)
        is_python_rule = key == RULE_KEY and is_python(previous)
        self.covers_register_vmap = is_python_rule and "_functorch" not in repr(previous)
        if is_python_rule:
            key, kernel = AHEAD_OF_RULES_KEY, _ahead_of_rules(op, make_kernel)
        else:
            kernel = make_kernel(previous.call_boxed)
        hide_from_dynamo(kernel)
        # Not torch.library.Library: it would refuse a later register_vmap on the same op.
        self._library = _C._dispatch_library("IMPL", op.namespace, key, __file__, 0)
        self._library.impl(op.name(), key, kernel, True)
        self._kernel = torch.library.get_kernel(op, key)
        # A Python kernel beneath may be removed, and a call that reaches it is slow anyway.
        self.parts = (
            None if is_python(previous) else Parts(key, self._library, self._kernel, previous)
        )
        self._only_rule_of = {op} if key == RULE_KEY and self.covers_fallback else set()
        _lacking_own_rule.update(self._only_rule_of)

    def remove(self) -> None:
        retire([(self._kernel, self.parts)])
        self._library.reset()
        _lacking_own_rule.difference_update(self._only_rule_of)


class Tripwire:
    """Calls back when an op that is not defined yet first runs under a transform.

    The dispatcher takes a kernel before the op's schema, however that comes to be loaded.
    ``callback`` must ``remove`` the tripwire. The call is then dispatched anew.
    """

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        name = name.removesuffix(".default")

        def kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
            callback()
            return op_named(name)(*args, **kwargs)

        hide_from_dynamo(kernel)
        self._library = _C._dispatch_library("IMPL", name.partition("::")[0], "", __file__, 0)
        self._library.impl(name, REWRITE_KEY, kernel, True)
        self._name = name
        _tripwired.add(name)

    def remove(self) -> None:
        if is_defined(self._name):  # Its kernel may be running.
            retire([torch.library.get_kernel(op_named(self._name), REWRITE_KEY)])
        self._library.reset()
        _tripwired.discard(self._name)


def _ahead_of_rules(op: OpOverload, make_kernel: Callable[[Kernel], Kernel]) -> Kernel:
    """Two Python kernels cannot share an op and a key: under a dispatch mode, as in tracing,
    PyTorch calls the one registered last in the place of either, even once it is removed."""

    def previous(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        return on_to_rules(op, keyset, *args, **kwargs)

    rule = make_kernel(previous)

    def kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (rule if layers.is_batching() else previous)(keyset, *args, **kwargs)

    return kernel


def on_to_rules(op: OpOverload, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Pass a call on from a kernel at ``AHEAD_OF_RULES_KEY``."""
    return op.redispatch(keyset - layers.keyset(AHEAD_OF_RULES_KEY), *args, **kwargs)


def is_python(kernel: Any) -> bool:
    return ".py:" in repr(kernel)


def retire(kernels: list[Any]) -> None:
    _retired.extend(kernels)


@contextlib.contextmanager
def overriding() -> Iterator[None]:
    """The context to make an ``Override`` in."""
    # The first vmap call would otherwise register its own Python kernels on top of ours.
    torch._functorch.vmap.lazy_load_decompositions()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


def hide_from_dynamo(kernel: Kernel) -> None:
    """After a graph break, Dynamo would try to compile the kernel and what it calls."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))


def schema(op: OpOverload) -> Any:
    return op._schema


def is_dispatched(op: OpOverload) -> bool:
    """False for the overloads that exist only in TorchScript."""
    return _C._dispatch_has_kernel(op.name())


def all_op_names() -> list[str]:
    undefined = {name for name in _tripwired.copy() if not is_defined(name)}
    return [name for name in _C._dispatch_get_all_op_names() if name not in undefined]


def is_defined(name: str) -> bool:
    """False for the name of an op that has a kernel but no schema."""
    try:
        op_named(name)
    except AttributeError:
        return False
    return True


def has_ops(namespace: str) -> bool:
    return any(name.startswith(f"{namespace}::") and is_defined(name) for name in all_op_names())


def op_named(name: str) -> OpOverload:
    """The op for one of ``all_op_names``."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def has_kernel(op: OpOverload, key: str) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def is_composite(op: OpOverload) -> bool:
    return has_kernel(op, "CompositeImplicitAutograd")


def has_batching_kernel(op: OpOverload) -> bool:
    return has_kernel(op, RULE_KEY) or has_kernel(op, "FuncTorchBatchedDecomposition")


def has_own_rule(op: OpOverload) -> bool:
    """Whether the op has a batching kernel other than ours."""
    return has_batching_kernel(op) and op not in _lacking_own_rule


def as_op(target: object) -> object:
    """The op behind a ``torch.library.custom_op`` function; anything else as it is."""
    return getattr(target, "_opoverload", target) if _is_custom_op(target) else target


def _is_custom_op(target: object) -> bool:
    return isinstance(target, torch.library.CustomOpDef)


def call_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run the C++ definition of a composite op in terms of other ops."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decompose(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run a composite op's definition in other ops. A tracer gets the one for symbolic sizes."""
    if _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PythonDispatcher):
        return op.decompose(*args, **kwargs)
    return call_composite(op, *args, **kwargs)


def python_decomposition(op: OpOverload) -> Kernel | None:
    return torch._decomp.decomposition_table.get(op)


def awaits_autocast(keyset: Any) -> bool:
    """Whether autocast is on, has a policy for the op being dispatched, and has yet to apply it."""
    return bool(keyset.raw_repr() & layers.autocast_bits())


def autocast_op_names() -> list[str]:
    """The ops that autocast has a policy for, on the CPU or on the device torch was built for."""
    accelerator = torch.accelerator.current_accelerator()
    keys = ["AutocastCPU", *([f"Autocast{accelerator.type.upper()}"] if accelerator else [])]
    known = (key for key in keys if hasattr(_C.DispatchKey, key))
    return sorted(set().union(*map(_C._dispatch_get_registrations_for_dispatch_key, known)))


def call_autocast(op: OpOverload, keyset: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Cast the arguments by the op's policy, then dispatch it anew with autocast off."""
    key = (keyset & layers.autocast_keys()).highestPriorityTypeId()
    return op._op_dk(key, *args, **kwargs)


_fallback_lock = threading.Lock()
_fallback_bans: list[bool] = []


def is_fallback_enabled() -> bool:
    return _C._functorch._is_vmap_fallback_enabled()


@contextlib.contextmanager
def fallback_disabled() -> Iterator[None]:
    """Make vmap's loop fallback raise. The flag is process-wide, so overlapping uses count."""
    with _fallback_lock:
        _fallback_bans.append(is_fallback_enabled())
        _C._functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        with _fallback_lock:
            _C._functorch._set_vmap_fallback_enabled(_fallback_bans.pop())
