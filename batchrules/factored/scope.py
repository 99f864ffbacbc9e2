"""``factored``: the block in which this thread's per-sample gradients are held as factors."""

from __future__ import annotations

import contextlib
import importlib
import threading
from collections.abc import Iterator

from batchrules._torch import thread_flags
from batchrules.core import dispatch
from batchrules.core.conditions import Switch


@contextlib.contextmanager
def factored() -> Iterator[None]:
    """Hold the per-sample weight gradients that this thread computes as products of thin factors.

    They are tensors of a subclass. Their norms, weighted sums and inner products come from the
    factors, and any other op makes them dense first. They stay valid after the block.

    Works as a ``with`` block or a decorator. If the rules are not installed, they are meanwhile.
    """
    with _rules, thread_flags.raised(thread_flags.FACTORED):
        yield


def is_active() -> bool:
    return thread_flags.is_set(thread_flags.FACTORED)


class _Rules:
    """Installed until the last thread leaves its block, if the user has not installed them."""

    def __init__(self) -> None:
        self._lock, self._undo = threading.Lock(), contextlib.ExitStack()
        self.users = Switch()

    def __enter__(self) -> None:
        # Registered only now, so that programs which never ask for factors pay nothing for them.
        importlib.import_module("batchrules.factored.layers")
        with self._lock:
            if not dispatch.is_installed():
                self._undo.enter_context(dispatch.installed())
            self.users.state.value += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self.users.state.value -= 1
            if not self.users.state.value:
                self._undo.close()


_rules = _Rules()

IS_ACTIVE = _rules.users.is_on & (lambda *_: is_active())
