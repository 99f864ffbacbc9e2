"""Conditions for ``when`` that C++ decides, so that a call which fails them never enters Python.

An argument goes by its position or its name in the schema. A list counts if a tensor in it does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import binary, layers
from batchrules.core.conditions import Bound, Check, Condition, every_size, simple
from batchrules.core.signature import Signature, Slot

__all__ = [
    "autocast",
    "batched",
    "beyond_one_reverse_pass",
    "cpu",
    "dtype",
    "empty",
    "equal",
    "forward_mode",
    "innermost",
    "large",
    "plain_autograd",
    "requires_grad",
    "shared",
    "size",
    "sparse",
    "strided",
    "under",
    "unequal",
    "unlike",
]

_SPARSE = frozenset(
    (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
)


def under(*transforms: str, count: int = 1) -> Condition:
    """At least ``count`` of the active transforms, a rule's own vmap too, are of these kinds."""
    check = Check("transforms", other=binary.transform_bits(*transforms), number=count)
    return simple(lambda *_: sum(t in transforms for t in layers.transforms()) >= count, check)


def innermost(transform: str) -> Condition:
    check = Check("innermost", other=binary.transform_bits(transform))
    return simple(lambda *_: layers.transforms()[-1:] == [transform], check)


autocast = simple(lambda *_: layers.is_autocast_on(), Check("autocast"))

forward_mode = simple(
    lambda *_: layers.in_forward_mode(),
    Check("dual_level"),
    Check("transforms", other=binary.transform_bits("Jvp"), number=1),
)

beyond_one_reverse_pass = forward_mode | under("Grad", count=2)

empty = simple(lambda *call: any(_may_be(n == 0) for n in _elements(*call)), Check("empty"))

plain_autograd = simple(
    lambda *call: any(_plain(x).requires_grad for x in _operands(*call)), Check("plain_autograd")
)


def large(elements: int, *product: Slot) -> Condition:
    """A tensor has this many elements, in all slices together.

    Given one or two arguments, it is their outer product that would, with one for each slice.
    """
    if len(product) > 2:
        raise TypeError(f"only.large takes a product of at most two arguments, but got {product}")

    def has_large(*call: Any) -> bool:
        return any(_may_be(count >= elements) for count in _elements(*call))

    def bind(sig: Signature) -> Bound:
        slots, readers = zip(*(_reader(sig, name) for name in dict.fromkeys(product)), strict=True)

        def holds(*call: Any) -> bool:
            each = math.prod(x.numel() for read in readers for x in _tensors(read(*call)))
            counts = ((_plain(x).numel(), x.numel()) for x in _operands(*call))
            return any(_may_be(each * all_ >= elements * one) for all_, one in counts)

        return Bound(holds, ((Check("large_product", slots[0], slots[-1], elements),),))

    is_large = Condition(bind) if product else simple(has_large, Check("large", number=elements))
    return every_size.is_on | is_large


def sparse(*arguments: Slot) -> Condition:
    return _of_tensor("sparse", arguments, lambda x: x.layout in _SPARSE)


def batched(*arguments: Slot, beyond: Slot | None = None) -> Condition:
    """A vmap batches one of them, and does not batch the argument ``beyond``."""
    if beyond is None:
        return _of_tensor("batched", arguments, layers.batch_levels)
    (argument,) = arguments
    levels = layers.batch_levels
    return _of_pair("batched_beyond", argument, beyond, lambda a, b: levels(a) - levels(b))


def shared(argument: Slot) -> Condition:
    """The innermost transform does not batch it."""

    def holds(x: Tensor) -> bool:
        return layers.current_level() not in layers.batch_levels(x)

    return _of_tensor("shared", [argument], holds)


def requires_grad(*arguments: Slot) -> Condition:
    """For plain autograd, or for any transform."""

    def holds(x: Tensor) -> bool:
        return any(layer.requires_grad for layer in layers.peel(x))

    return _of_tensor("requires_grad", arguments, holds)


def dtype(argument: Slot, *dtypes: torch.dtype) -> Condition:
    return _of_tensor("dtype", [argument], lambda x: x.dtype in dtypes, dtypes)


def cpu(argument: Slot) -> Condition:
    return _of_tensor("keyed", [argument], lambda x: x.is_cpu, [binary.cpu_bit()])


def strided(argument: Slot) -> Condition:
    """Its slices are not contiguous."""
    return _of_tensor("strided", [argument], lambda x: not x.is_contiguous())


def size(argument: Slot, dim: int, length: int) -> Condition:
    """Its slices have this ``dim``, counted from 0, and it has this ``length``."""
    if dim < 0:
        raise ValueError(f"only.size counts dims from 0, but got {dim}")

    def holds(x: Tensor) -> bool:
        return dim < x.dim() and x.size(dim) == length

    return _of_tensor("size", [argument], holds, [length], other=dim)


def unlike(a: Slot, b: Slot) -> Condition:
    """Their slices differ in shape or dtype."""
    return _of_pair("unlike", a, b, lambda a, b: a.dtype != b.dtype or a.shape != b.shape)


def equal(argument: Slot, *values: int | torch.memory_format) -> Condition:
    def bind(sig: Signature) -> Bound:
        slot, read = _reader(sig, argument)
        rows = tuple((Check("equal", slot, number=value),) for value in values)
        return Bound(lambda args, kwargs: read(args, kwargs) in values, rows)

    return Condition(bind)


def unequal(argument: Slot, value: int) -> Condition:
    def bind(sig: Signature) -> Bound:
        slot, read = _reader(sig, argument)
        rows = ((Check("unequal", slot, number=value),),)
        return Bound(lambda args, kwargs: read(args, kwargs) != value, rows)

    return Condition(bind)


def _of_tensor(
    name: str,
    arguments: Sequence[Slot],
    test: Callable[[Tensor], Any],
    numbers: Sequence[Any] = (0,),
    other: int = 0,
) -> Condition:
    def bind(sig: Signature) -> Bound:
        slots, readers = zip(*(_reader(sig, argument) for argument in arguments), strict=True)

        def holds(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
            for read in readers:
                value = read(args, kwargs)
                if test(value) if isinstance(value, Tensor) else any(map(test, _tensors(value))):
                    return True
            return False

        return Bound(holds, tuple((Check(name, s, other, n),) for s in slots for n in numbers))

    return Condition(bind)


def _of_pair(name: str, a: Slot, b: Slot, test: Callable[[Tensor, Tensor], Any]) -> Condition:
    def bind(sig: Signature) -> Bound:
        (slot, read), (other, read_other) = _reader(sig, a), _reader(sig, b)
        if not sig.tensor_lists.isdisjoint((slot, other)):
            raise TypeError(f"only single tensors can be compared, but {sig.text} takes a list")

        def holds(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
            pair = read(args, kwargs), read_other(args, kwargs)
            return all(isinstance(x, Tensor) for x in pair) and test(*pair)

        return Bound(holds, ((Check(name, slot, other),),))

    return Condition(bind)


def _reader(sig: Signature, argument: Slot) -> tuple[int, Callable[..., Any]]:
    """The argument's place in the schema, and how to get it from a call that lacks its defaults."""
    names = list(sig.names.values())
    if argument not in (*names, *range(len(names))):
        raise ValueError(f"a condition names the argument {argument!r}, which {sig.text} lacks")
    place = names.index(argument) if isinstance(argument, str) else argument
    if place < len(sig.defaults):
        default = sig.defaults[place]
        return place, lambda args, _: args[place] if place < len(args) else default
    name = names[place]
    return place, lambda _, kwargs: kwargs.get(name, sig.keyword_defaults[name])


def _tensors(value: Any) -> list[Tensor]:
    return [x for x in (value if isinstance(value, list) else (value,)) if isinstance(x, Tensor)]


def _operands(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    return (x for value in (*args, *kwargs.values()) for x in _tensors(value))


def _plain(x: Tensor) -> Tensor:
    *_, plain = layers.peel(x)
    return plain


def _elements(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[int]:
    return (_plain(x).numel() for x in _operands(args, kwargs))


def _may_be(answer: bool | torch.SymBool) -> bool:
    """A symbolic size could be either, and asking would tie the trace to the answer."""
    return answer if isinstance(answer, bool) else True
