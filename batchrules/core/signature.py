"""What the plumbing needs from an op's schema, worked out once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from batchrules._torch import dispatcher
from batchrules._torch.dispatcher import OpOverload

# Where an argument arrives: its position, or its name if it is keyword-only.
Slot = int | str

_UNTAGGED_POINTWISE = {"eq_", "ne_", "lt_", "le_", "gt_", "ge_", "floor_divide_"}


class Signature:
    def __init__(self, op: OpOverload) -> None:
        schema = dispatcher.schema(op)
        arguments = {a.name if a.kwarg_only else i: a for i, a in enumerate(schema.arguments)}
        self.op = op
        self.text = str(schema)
        self.names: dict[Slot, str] = {slot: a.name for slot, a in arguments.items()}
        self.defaults = tuple(_default(a) for a in schema.arguments if not a.kwarg_only)
        self.keyword_defaults = {a.name: _default(a) for a in schema.arguments if a.kwarg_only}
        self.tensors = tuple(slot for slot, a in arguments.items() if _holds_tensors(a))
        self.tensor_lists = frozenset(
            i for i, a in enumerate(schema.arguments) if _lists_tensors(a)
        )
        self.written = tuple(slot for slot, a in arguments.items() if _is_written(a))
        self.result_is_tensor = tuple(_holds_tensors(r) for r in schema.returns)
        self.result_is_list = tuple(r.type.kind() == "ListType" for r in schema.returns)
        self.may_return_none = [r.type.kind() for r in schema.returns] == ["OptionalType"]
        # For each result, the written argument that it is, if any.
        self.result_aliases = tuple(
            next((s for s in self.written if _aliases(result, arguments[s])), None)
            for result in schema.returns
        )
        self.has_one_new_result = (self.result_aliases, self.result_is_list) == ((None,), (False,))
        self.is_pointwise = (
            torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _UNTAGGED_POINTWISE
        )
        self.is_batchable = (
            bool(self.tensors)
            and not any(isinstance(slot, str) for slot in self.written if op.namespace == "aten")
            and "Dimname" not in op.name().title()
        )

    def complete(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The dispatcher leaves out arguments that equal their defaults; put them back."""
        return [*args, *self.defaults[len(args) :]], {**self.keyword_defaults, **kwargs}

    def misfit(self, parameters: inspect.Signature) -> str | None:
        """Why a function with these cannot take this op's arguments, or None if it can."""
        try:
            parameters.bind(*self.defaults, **self.keyword_defaults)
        except TypeError as error:
            return str(error)
        # Names are free, but the schema's own in another order are surely a mistake.
        theirs = [name for slot, name in self.names.items() if isinstance(slot, int)]
        pairs = set(zip(parameters.parameters, theirs, strict=False))
        swapped = sorted(own for own, other in pairs if own != other and (other, own) in pairs)
        return f"{' and '.join(map(repr, swapped))} are swapped" if swapped else None


signature = functools.cache(Signature)


def items_at(slots: Sequence[Slot], args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments at ``slots``, with lists flattened and None left out."""
    for slot in slots:
        argument = args[slot] if isinstance(slot, int) else kwargs[slot]
        for item in argument if isinstance(argument, list | tuple) else (argument,):
            if item is not None:
                yield item


def map_at(
    slots: Sequence[Slot], function: Callable[[Any], Any], args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Copies of the arguments with ``function`` applied to the ``items_at`` those slots."""
    args, kwargs = args.copy(), kwargs.copy()
    for slot in slots:
        holder: Any = args if isinstance(slot, int) else kwargs
        argument = holder[slot]
        if isinstance(argument, list):
            holder[slot] = [item if item is None else function(item) for item in argument]
        elif argument is not None:
            holder[slot] = function(argument)
    return args, kwargs


def _holds_tensors(argument: Any) -> bool:
    return "Tensor" in str(argument.type)


def _lists_tensors(argument: Any) -> bool:
    lists = "List[Tensor]", "List[Optional[Tensor]]", "Optional[List[Tensor]]"
    return str(argument.type) in lists


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def _aliases(result: Any, argument: Any) -> bool:
    return _is_written(result) and result.alias_info.before_set == argument.alias_info.before_set


def _default(argument: Any) -> Any:
    """A schema keeps dtypes and memory formats as ints; a rule should see the real thing."""
    value, kind = argument.default_value, str(argument.real_type)
    if value is not None and "MemoryFormat" in kind:
        formats = "contiguous_format", "preserve_format", "channels_last", "channels_last_3d"
        return getattr(torch, formats[value])
    if value is not None and "ScalarType" in kind:
        dtypes = "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
        return getattr(torch, dtypes[value]) if value < len(dtypes) else value
    return value
