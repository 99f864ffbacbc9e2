"""Checking what a rule returned, and putting it in the form that the dispatcher expects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from batchrules.core.batched import Batched
from batchrules.core.registry import Entry
from batchrules.core.signature import Signature, signature

Wrap = Callable[[Tensor, int, int], Tensor]


def wrap_all(
    wrap: Wrap,
    entry: Entry,
    result: Any,
    batch_size: int,
    level: int,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """A rule's results as tensors batched at ``level``. A written argument is returned itself."""
    sig = signature(entry.op)
    aliases = sig.result_aliases
    if sig.written:
        args, kwargs = sig.complete(args, kwargs)
    outputs = _count(entry, sig, result) if None in aliases else aliases
    wrapped = []
    for index, (output, alias) in enumerate(zip(outputs, aliases, strict=True)):
        if alias is not None:
            output = args[alias] if isinstance(alias, int) else kwargs[alias]
        elif sig.result_is_tensor[index] and sig.result_is_list[index]:
            if not isinstance(output, list | tuple):
                raise RuntimeError(f"{entry} must return a list, but returned {output!r}")
            output = [wrap_one(wrap, entry, item, batch_size, level) for item in output]
        elif sig.result_is_tensor[index]:
            output = wrap_one(wrap, entry, output, batch_size, level)
        wrapped.append(output)
    return _pack(wrapped)


def check_rewritten(entry: Entry, sig: Signature, result: Any) -> Any:
    return _pack(_count(entry, sig, result)) if sig.result_aliases else None


def map_batched(function: Callable[[Batched], Any], value: Any) -> Any:
    """Apply ``function`` to each ``Batched`` in nested lists and tuples."""
    return map_instances(Batched, function, value)


def map_instances(kind: type | tuple[type, ...], function: Callable[[Any], Any], value: Any) -> Any:
    """Several times faster than a pytree map, which matters once per op call."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list):
        return [map_instances(kind, function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_instances(kind, function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_instances(kind, function, item) for key, item in value.items()}
    return value


def _count(entry: Entry, sig: Signature, result: Any) -> Sequence[Any]:
    expected = len(sig.result_aliases)
    if result is None and not sig.may_return_none:
        raise RuntimeError(
            f"{entry} returned None. Return the op's result, or NotImplemented to pass the call on."
        )
    is_many = isinstance(result, list | tuple) and sig.result_is_list != (True,)
    outputs = result if is_many else (result,)
    if len(outputs) != expected:
        raise RuntimeError(f"{entry} returned {len(outputs)} results, but the op has {expected}")
    return outputs


def _pack(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def wrap_one(wrap: Wrap, entry: Entry, output: Any, batch_size: int, level: int) -> Tensor | None:
    if output is None:
        return None
    if not isinstance(output, Batched):
        raise RuntimeError(
            f"{entry} returned a {type(output).__name__} where a Batched is due. Say where the "
            "batch is: Batched(tensor, 0), Batched.split(...), or Batched(tensor, None) if shared."
        )
    if output.dim is None:
        return output.value
    if output.batch_size != batch_size:
        raise RuntimeError(
            f"{entry} returned batch size {output.batch_size} (dim {output.dim} of shape "
            f"{tuple(output.value.shape)}), but the batch size is {batch_size}"
        )
    return wrap(output.value, output.dim, level)
