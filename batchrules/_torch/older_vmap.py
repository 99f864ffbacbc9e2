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
from torch.autograd import forward_ad

from batchrules._torch import dispatcher, layers
from batchrules._torch.dispatcher import Kernel, OpOverload

_C: Any = torch._C
_F: Any = torch._C._functorch

_KEY_NAME = "Batched"
_MODE_KEY_NAME = "VmapMode"
_KEY = _C._parse_dispatch_key(_KEY_NAME)
_AUTOGRAD_KEY = _C.DispatchKey.AutogradFunctionality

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
    wrapper = tensor
    for level in levels:
        wrapper = torch._add_batch_dim(wrapper, 0, level)
    if tensor.is_conj():
        _C._set_conj(wrapper, True)
    if tensor.is_neg():
        _C._set_neg(wrapper, True)
    return wrapper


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
        self._library = _C._dispatch_library(
            "IMPL", name.partition("::")[0], _KEY_NAME, __file__, 0
        )
        self._library.impl(name, _KEY_NAME, kernel, True)
        self._previous = previous

    @functools.cached_property
    def parts(self) -> dispatcher.Parts | None:
        if dispatcher.is_python(self._previous):
            return None
        return dispatcher.Parts(_KEY_NAME, self._library, _kernel_of(self._name), self._previous)

    def remove(self) -> None:
        dispatcher.retire([(_kernel_of(self._name), vars(self).get("parts"))])
        self._library.reset()


def _kernel_of(name: str) -> Any:
    if not (name.startswith("aten::") or dispatcher.is_defined(name)):
        return None
    return _C._dispatch_get_computed_kernel_for_dispatch_key(name, _KEY)


class Interception:
    """A kernel that runs for any call of ``op`` inside the older vmap, until ``remove``.

    ``function`` sees the arguments ahead of autograd. ``NotImplemented`` lets the call go on.
    """

    def __init__(self, op: OpOverload, function: Kernel) -> None:
        def kernel(keyset: Any, /, *args: Any) -> Any:
            result = function(*args)
            if result is NotImplemented:
                return op.redispatch(keyset - layers.keyset(_MODE_KEY_NAME), *args)
            return result

        dispatcher.hide_from_dynamo(kernel)
        self._library = _C._dispatch_library("IMPL", "aten", "", __file__, 0)
        self._library.impl(op.name(), _MODE_KEY_NAME, kernel, True)
        key = _C._parse_dispatch_key(_MODE_KEY_NAME)
        self._kernel = _C._dispatch_get_computed_kernel_for_dispatch_key(op.name(), key)

    def remove(self) -> None:
        dispatcher.retire([self._kernel])
        self._library.reset()


def on_entry(callback: Callable[[], None]) -> Interception:
    """Calls back when the older vmap wraps an argument."""

    def see(*_: Any) -> Any:
        callback()
        return NotImplemented

    return Interception(torch.ops.aten._add_batch_dim.default, see)


def indexing_backward_out_of_place() -> Interception:
    """The backward of ``x[index]`` adds into zeros. So does its tangent, where no batch fits."""

    def put(
        target: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *_: bool
    ) -> Any:
        is_in_kernel = _C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD_KEY)
        if is_in_kernel or not layers.in_forward_mode() or layers.transforms():
            return NotImplemented
        own, added = (forward_ad.unpack_dual(x).tangent for x in (target, values))
        if own is not None or added is None or not is_batched(added):
            return NotImplemented
        with _C._ExcludeDispatchKeyGuard(layers.keyset(_MODE_KEY_NAME)):
            return target.copy_(torch.ops.aten.index_put(target, indices, values, accumulate))

    return Interception(torch.ops.aten._index_put_impl_.default, put)
