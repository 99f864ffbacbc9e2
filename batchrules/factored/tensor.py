"""The tensor subclass, and the way that each op takes through it."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import dispatcher, layers, subclasses
from batchrules._torch.dispatcher import OpOverload
from batchrules._torch.values import outside_transforms
from batchrules.core.ops import aten, overloads
from batchrules.core.results import map_instances
from batchrules.core.signature import items_at, signature
from batchrules.factored import memory, ops, respelling
from batchrules.factored.terms import Unfit
from batchrules.factored.view import View


def _named(names: str) -> frozenset[OpOverload]:
    """Without the ``out=`` overloads, and those that view the bytes as another dtype."""
    found = (op for name in names.split() for op in overloads(f"aten::{name}"))
    return frozenset(op for op in found if not str(op).endswith(("out", ".dtype")))


_VIEWS = _named(
    "alias as_strided detach diagonal expand permute select slice split split_with_sizes squeeze t"
    " transpose unbind unfold unsqueeze view _reshape_alias _unsafe_view"
)
_READING_NO_ENTRY = _named(
    "as_strided_ squeeze_ t_ transpose_ unsqueeze_ is_same_size is_pinned"
    " empty_like full_like ones_like rand_like randn_like zeros_like"
    " new_empty new_empty_strided new_full new_ones new_zeros"
)
_ONLY_READING = _named("allclose equal _local_scalar_dense")


def _once_dense(name: str) -> Callable[..., Any]:
    """For a method that reaches the memory without calling an op."""

    def method(self: Factored, /, *args: Any, **kwargs: Any) -> Any:
        memory.make_dense(self, f"Tensor.{name}")
        return getattr(_plain(self), name)(*args, **kwargs)

    return method


class Factored(Tensor):
    """Per-sample gradients, which have no entries until an op needs them."""

    __torch_function__ = subclasses.NO_TORCH_FUNCTION

    @staticmethod
    def holding(view: View) -> Factored:
        tensor = subclasses.hollow(Factored, view.shape, view.strides, view.dtype, view.device)
        memory.hold(tensor, view.stored)
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op in _VIEWS:
            return _viewed(op, args, kwargs)
        if len(types) > 1:  # The other subclass must see the op too.
            args, kwargs = map_instances(Factored, lambda t: _entries(t, op), (args, kwargs))
            return op(*args, **kwargs)
        if _is_composite(op):  # It comes whole in inference mode.
            return dispatcher.call_composite(op, *args, **kwargs)
        if op not in _READING_NO_ENTRY:
            with contextlib.suppress(Unfit):
                return _from_factors(op, args, kwargs)
            args, kwargs = _with_entries(op, args, kwargs)
        with subclasses.as_if_plain():
            return op(*args, **kwargs)

    __dlpack__ = _once_dense("__dlpack__")
    as_subclass = _once_dense("as_subclass")
    const_data_ptr = _once_dense("const_data_ptr")
    data_ptr = _once_dense("data_ptr")
    numpy = _once_dense("numpy")
    untyped_storage = _once_dense("untyped_storage")

    def apply_(self, function: Callable[..., Any]) -> Tensor:
        _once_dense("apply_")(self, function)
        return self

    def tolist(self) -> Any:
        return _plain(memory.readable(self, "Tensor.tolist")).tolist()

    def __float__(self) -> float:
        """``torch.tensor([x])`` calls this with ``__torch_dispatch__`` off."""
        return float(_plain(memory.readable(self, "Tensor.__float__")))

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return _plain(memory.readable(self, "Tensor.__repr__")).__repr__(**options)

    def __format__(self, spec: str) -> str:
        return format(_plain(memory.readable(self, "Tensor.__format__")), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As an ordinary tensor, which loads without this library."""
        memory.make_dense(self, "pickling")
        return _plain(self).detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        memory.make_dense(self, "copy.deepcopy")
        plain = _plain(self)
        if self.is_leaf:
            plain = plain.detach().requires_grad_(self.requires_grad)
            plain.grad = self.grad
        return copy.deepcopy(plain, memo)


dispatcher.hide_from_dynamo(Factored.__torch_dispatch__)
_is_composite = functools.cache(dispatcher.is_composite)


def _viewed(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with subclasses.as_if_plain():
        result = op(*args, **kwargs)
        if memory.is_hollow(args[0]) or op is aten.detach.default:
            return map_instances(
                Tensor, functools.partial(subclasses.as_instance, Factored), result
            )
        return result


def _from_factors(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op in respelling.FUNCTIONS:
        return respelling.FUNCTIONS[op](*args, **kwargs)
    if op not in ops.FUNCTIONS and op not in ops.WRITES:
        raise Unfit
    operands = map_instances(Factored, lambda t: memory.view_of(t) or _plain(t), args)
    if op in ops.WRITES:
        stored = ops.write(op, *operands, **kwargs)
        if stored is not None:
            memory.hold(args[0], stored)
        return args[0]
    result = ops.FUNCTIONS[op](*operands, **kwargs)
    return map_instances(View, _as_tensor, result)


def _as_tensor(view: View) -> Tensor:
    return view.dense() if view.stored.matrix.is_dense else Factored.holding(view)


def _with_entries(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    sig, cause = signature(op), op.name()
    # An op of any other kind may keep or change an argument although its schema does not say so.
    is_known = op in ops.FUNCTIONS or op in ops.WRITES or op in _ONLY_READING
    if is_known or torch.Tag.pointwise in op.tags or torch.Tag.reduction in op.tags:
        targets = list(items_at(sig.written, *sig.complete(args, kwargs)))
    else:
        targets = [args, kwargs]
    map_instances(Factored, lambda tensor: memory.make_dense(tensor, cause), targets)
    return map_instances(Factored, lambda tensor: memory.readable(tensor, cause), (args, kwargs))


def _entries(tensor: Factored, op: OpOverload) -> Tensor:
    memory.make_dense(tensor, op.name())
    return _plain(tensor)


def _plain(tensor: Tensor) -> Tensor:
    """An ordinary tensor on the same storage, which must hold the entries."""
    with subclasses.as_if_plain(), outside_transforms():
        return aten.alias.default(tensor)


def _before_sharing_storage(*tensors: Tensor) -> Any:
    """``a.data = b`` passes a storage on unseen. It only checks the two types, with this op."""
    map_instances(Factored, lambda tensor: memory.make_dense(tensor, "Tensor.data"), tensors)
    return NotImplemented


def _cosine_similarity(a: Tensor, b: Tensor, *options: Any) -> Any:
    if any(isinstance(x, Factored) for x in (a, b)) and not layers.is_autocast_on():
        with contextlib.suppress(Unfit):
            return respelling.cosine_similarity(a, b, *options)
    return NotImplemented


_intercepts = (
    subclasses.intercept(aten._has_compatible_shallow_copy_type.default, _before_sharing_storage),
    subclasses.intercept(aten.cosine_similarity.default, _cosine_similarity),
)
