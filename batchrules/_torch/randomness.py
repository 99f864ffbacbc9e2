"""vmap's ``randomness`` setting, and the ops that it applies to."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from batchrules._torch import dispatcher, wrappers
from batchrules._torch.dispatcher import Kernel, OpOverload

_C: Any = torch._C
_F: Any = torch._C._functorch

# These draw by calling other random ops.
_INDIRECT = ("dropout", "rrelu", "attention")


def setting(level: int) -> str:
    """The ``randomness`` of the vmap at ``level``: "error", "same" or "different"."""
    layer = _F.get_interpreter_stack()[level - 1]  # The pointer below does not keep it alive.
    return _F.CVmapInterpreterPtr(layer).randomness().name.lower()


@contextlib.contextmanager
def unbatched(level: int) -> Iterator[None]:
    """Random ops draw one sample, instead of one for each slice of the vmap at ``level``."""
    with wrappers.beneath(level + 1):
        original = _F.pop_dynamic_layer_stack()
        _F._vmap_increment_nesting(1, "same")
    try:
        yield
    finally:
        with wrappers.beneath(level + 1):
            _F._vmap_decrement_nesting()
            _F.push_dynamic_layer_stack(original)


@contextlib.contextmanager
def shared_layer() -> Iterator[int]:
    """A vmap that batches nothing, so that random ops take the path they take under vmap."""
    level = _F._vmap_increment_nesting(1, "same")
    try:
        yield level
    finally:
        _F._vmap_decrement_nesting()


@contextlib.contextmanager
def forbidden() -> Iterator[None]:
    """Make random ops raise without a vmap, by the dispatch key of PyTorch's older vmap."""
    try:
        with _C._IncludeDispatchKeyGuard(_C._parse_dispatch_key("VmapMode")):
            yield
    except RuntimeError as error:
        if "calling random operations inside of vmap" in str(error):
            error.args = (
                "vmap: called random operation while in randomness error mode. Pass "
                "randomness='same' or randomness='different' to vmap.",
            )
        raise


def is_refusal(error: BaseException) -> bool:
    return "randomness error mode" in str(error)


class DrawKernels:
    """A kernel in front of each op that draws under vmap, until ``remove``.

    ``see(op, draw, args)`` returns the op's result; ``draw()`` runs the op.
    """

    def __init__(self, see: Callable[[OpOverload, Callable[[], Any], Any], Any]) -> None:
        key = dispatcher.AHEAD_OF_RULES_KEY
        self._library = _C._dispatch_library("IMPL", "aten", "", __file__, 0)
        self._kernels = []
        with dispatcher.overriding():
            for name in _C._dispatch_get_registrations_for_dispatch_key(key):
                if name.startswith("aten::") and _draws_itself(op := dispatcher.op_named(name)):
                    previous = torch.library.get_kernel(op, key)
                    self._library.impl(name, key, _in_front(op, previous.call_boxed, see), True)
                    self._kernels.append(torch.library.get_kernel(op, key))

    def remove(self) -> None:
        dispatcher.retire(self._kernels)
        self._library.reset()


def _draws_itself(op: OpOverload) -> bool:
    name = op.name()
    if name == "aten::native_dropout":
        return True
    if torch.Tag.nondeterministic_seeded not in op.tags or name.endswith("out"):
        return False
    # A Python kernel is not PyTorch's own, and two of them cannot share a key.
    is_native = ".py:" not in repr(torch.library.get_kernel(op, dispatcher.AHEAD_OF_RULES_KEY))
    return is_native and not any(part in name for part in _INDIRECT)


def _in_front(op: OpOverload, previous: Kernel, see: Kernel) -> Kernel:
    def kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        return see(op, functools.partial(previous, keyset, *args, **kwargs), args)

    dispatcher.hide_from_dynamo(kernel)
    return kernel
