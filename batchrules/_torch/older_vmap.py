"""The vmap that ``torch.autograd`` still uses, for ``is_grads_batched`` and ``vectorize``.

Its tensors carry the dispatch key ``Batched``, and one wrapper holds the dims of all levels.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import dispatcher, layers
from batchrules._torch.dispatcher import Kernel

_C: Any = torch._C
_F: Any = torch._C._functorch

_KEY_NAME = "Batched"
_MODE_KEY_NAME = "VmapMode"
_KEY = _C._parse_dispatch_key(_KEY_NAME)

is_batched: Callable[[Tensor], bool] = _F.is_legacy_batchedtensor


def unwrap(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The physical tensor and the levels of its leading dims, outermost first.

    PyTorch's own count of levels is of no use here: autograd's threads do not inherit it.
    """
    lower = torch._remove_batch_dim(tensor, 1, 1, 0)
    if not is_batched(lower):  # The usual case.
        return lower, [1]
    levels, rest = [], tensor
    for level in itertools.count(1):
        if not is_batched(rest):
            break
        # For a level that it lacks, a tensor gets a new dim of the size asked for.
        lower, wider = (torch._remove_batch_dim(rest, level, size, 0) for size in (1, 2))
        if lower.size(0) == wider.size(0):
            rest = lower
            levels.append(level)
    for level in reversed(levels):
        tensor = torch._remove_batch_dim(tensor, level, 1, 0)
    return tensor, levels


def wrap(tensor: Tensor, levels: Iterable[int]) -> Tensor:
    """Undo ``unwrap``."""
    for level in levels:
        tensor = torch._add_batch_dim(tensor, 0, level)
    return tensor


def follow(wrapper: Tensor, value: Tensor, levels: list[int]) -> None:
    """Give a wrapper the new shape of its ``value``, after an op such as ``squeeze_``."""
    if unwrap(wrapper)[0] is not value:
        raise RuntimeError("vmap: cannot reshape in place a tensor whose batch is not in front")
    with _C._ExcludeDispatchKeyGuard(layers.keyset(_KEY_NAME)):
        wrapper.data = wrap(value, levels)


@functools.cache
def ops_with_rules() -> frozenset[str]:
    """As PyTorch ships them, so this is first called before any ``Override`` is made."""
    return frozenset(_C._dispatch_get_registrations_for_dispatch_key(_KEY_NAME))


def ops_that_loop() -> set[str]:
    """The ops that have no rule. Neither vmap takes the ``out=`` forms, so those are left out."""
    names = set(dispatcher.all_op_names()) - ops_with_rules()
    return {name for name in names if not name.endswith((".out", "_out", ".grad_input"))}


def ops_with_newer_rules() -> set[str]:
    return set(_C._dispatch_get_registrations_for_dispatch_key(dispatcher.RULE_KEY))


class Override:
    """A Python kernel on top of the older vmap's rule or loop for one op, until ``remove``.

    It goes by name: making the ``OpOverload`` of every op would take ten times as long. An op that
    is not defined yet has no earlier kernel.
    """

    def __init__(self, name: str, make_kernel: Callable[[Any], Kernel]) -> None:
        self._name, previous = name, _kernel_of(name)
        self.is_early = previous is None
        kernel = make_kernel(previous and previous.call_boxed)
        dispatcher.hide_from_dynamo(kernel)
        self._library = _C._dispatch_library("IMPL", name.partition("::")[0], "", __file__, 0)
        self._library.impl(name, _KEY_NAME, kernel, True)

    def remove(self) -> None:
        dispatcher.retire([_kernel_of(self._name)])
        self._library.reset()


def _kernel_of(name: str) -> Any:
    if not (name.startswith("aten::") or dispatcher.is_defined(name)):
        return None
    return _C._dispatch_get_computed_kernel_for_dispatch_key(name, _KEY)


class Tripwire:
    """Calls back when the older vmap wraps an argument, until ``remove``."""

    def __init__(self, callback: Callable[[], None]) -> None:
        op = torch.ops.aten._add_batch_dim.default

        def kernel(keyset: Any, /, *args: Any) -> Any:
            callback()
            return op.redispatch(keyset - layers.keyset(_MODE_KEY_NAME), *args)

        dispatcher.hide_from_dynamo(kernel)
        self._library = _C._dispatch_library("IMPL", "aten", "", __file__, 0)
        self._library.impl(op.name(), _MODE_KEY_NAME, kernel, True)
        key = _C._parse_dispatch_key(_MODE_KEY_NAME)
        self._kernel = _C._dispatch_get_computed_kernel_for_dispatch_key(op.name(), key)

    def remove(self) -> None:
        dispatcher.retire([self._kernel])
        self._library.reset()
