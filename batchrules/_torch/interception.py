"""Seeing every op on its way to a batching rule, and every kernel that then does the work."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from batchrules._torch import dispatcher, thread_flags
from batchrules._torch.dispatcher import Kernel, OpOverload

_C: Any = torch._C

_KEY = dispatcher.AHEAD_OF_RULES_KEY
_STATE = "batchrules.interception"

# These batch well, and are given Python numbers in the place of tensors, which would not survive
# a trip through Python unchanged.
_UNSEEN = {f"aten::{name}" for name in ("result_type", "to", "_to_copy", "_conj")} | {
    f"aten::{name}{suffix}" for name in ("add", "sub", "mul", "div") for suffix in ("", "_")
}


class VmapKernels:
    """A kernel ahead of each covered op's batching rule or fallback, until ``remove``.

    ``see(op, proceed, args, kwargs)`` must return ``proceed(*args, **kwargs)``. It is called in
    all threads, for batched and unbatched operands.
    """

    def __init__(self, see: Kernel) -> None:
        self._see = see
        self._lock = threading.Lock()
        self._known: set[str] = set()
        self._libraries: dict[str, Any] = {}
        self._kernels: list[Any] = []

    def remove(self) -> None:
        dispatcher.retire(self._kernels)
        for library in self._libraries.values():
            library.reset()

    def cover_new_ops(self) -> None:
        with self._lock:
            for name in set(dispatcher.all_op_names()) - self._known:
                self._known.add(name)
                # Random ops have their rules at this key.
                is_taken = _C._dispatch_has_kernel_for_dispatch_key(name, _KEY)
                if not is_taken and name.partition(".")[0] not in _UNSEEN:
                    self._cover(name)

    def _cover(self, name: str) -> None:
        see = self._see

        def kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
            op = dispatcher.op_named(name)
            return see(op, functools.partial(dispatcher.on_to_rules, op, keyset), args, kwargs)

        dispatcher.hide_from_dynamo(kernel)
        namespace = name.partition("::")[0]
        if namespace not in self._libraries:
            self._libraries[namespace] = _C._dispatch_library("IMPL", namespace, "", __file__, 0)
        self._libraries[namespace].impl(name, _KEY, kernel, True)
        key = getattr(_C.DispatchKey, _KEY)
        self._kernels.append(_C._dispatch_get_computed_kernel_for_dispatch_key(name, key))


@contextlib.contextmanager
def before_each_vmap(callback: Callable[[], None]) -> Iterator[None]:
    """Call back whenever this thread enters a vmap, unless a profiler has taken Python's hook.

    The dispatcher has no way to tell Python that an op was defined, so this is the time to look.
    """
    entry = torch._functorch.vmap._flat_vmap.__code__

    def hook(frame: FrameType, event: str, argument: Any) -> None:
        if frame.f_code is entry and event == "call":
            callback()

    dispatcher.hide_from_dynamo(hook)
    if sys.getprofile() is None:
        sys.setprofile(hook)
    try:
        yield
    finally:
        if sys.getprofile() is hook:
            sys.setprofile(None)


def compiling_off() -> contextlib.AbstractContextManager[Any]:
    """A compiled graph has no vmap left in it. Dynamo is not imported just to be turned off."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()


@contextlib.contextmanager
def watching_thread(value: object, see_kernel: Kernel) -> Iterator[None]:
    """Pass this thread's ops on plain tensors through ``see_kernel(op, args, kwargs)``.

    Autograd's threads inherit the watch, and ``state()``, which is ``value``.
    """
    thread_flags.put(_STATE, value)
    try:
        with _KernelMode(see_kernel):
            yield
    finally:
        thread_flags.put(_STATE, None)


def state() -> Any:
    return thread_flags.get(_STATE)


class _KernelMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, see_kernel: Kernel) -> None:
        super().__init__()
        self.see_kernel = see_kernel
        dispatcher.hide_from_dynamo(self.__torch_dispatch__)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise Dynamo would give up for good on what it meets meanwhile.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It would take seconds to import.

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not isinstance(op, OpOverload):
            return op(*args, **(kwargs or {}))
        return self.see_kernel(op, args, kwargs or {})
