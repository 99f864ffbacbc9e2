"""The ways to batch that whole classes of ops share. ``Family`` registers each in one line."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from batchrules._torch import dispatcher, layers
from batchrules._torch.dispatcher import OpOverload
from batchrules.authoring.arguments import map_tensors, operands_of
from batchrules.authoring.refusal import refuse
from batchrules.authoring.writing import assign
from batchrules.core.batched import Batched
from batchrules.core.registry import Function
from batchrules.core.results import map_batched


def per_sample(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """From inside a rule, map ``function`` over the ``Batched`` arguments: a light vmap."""
    batch_size = operands_of(args, kwargs)[0].batch_size
    with layers.vmap_level(batch_size) as level:

        def wrap(x: Batched) -> Tensor:
            return x.value if x.dim is None else layers.wrap(x.value, x.dim, level)

        args, kwargs = map_batched(wrap, (args, kwargs))
        result = function(*args, **kwargs)
        return map_tensors(lambda t: Batched(*layers.unwrap(t, level), batch_size), result)


@contextlib.contextmanager
def merged_for_writing(target: Batched, dim: int) -> Iterator[Tensor]:
    """``target.merge(dim)``. Where that is a copy, the end of the block writes it back."""
    dim = target.physical_dim(dim) - 1
    merged = target.merge(dim)
    yield merged
    apart = target.move(dim)
    (count, size), (outer, inner) = apart.shape[dim : dim + 2], apart.stride()[dim : dim + 2]
    if not (count == 1 or size == 1 or outer == size * inner):
        assign(apart, merged.view_as(apart))


def broadcast_batch(op: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call an ``op`` that broadcasts its tensors, with the batch as a first dim."""
    ndim = max(operand.ndim for operand in operands_of(args, kwargs))
    # A shared operand stays as it is: it broadcasts, and a 0-d one may live on another device.
    args, kwargs = map_batched(
        lambda x: x.value if x.is_shared else x.move(ndim=ndim), (args, kwargs)
    )
    return map_tensors(Batched, op(*args, **kwargs))


def merge_first_dim(op: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``op`` with the batch merged into each first dim, and split it off each result."""
    operands = operands_of(args, kwargs)
    if not all(operand.ndim for operand in operands):
        return refuse(op, *args, **kwargs)
    batch_size = operands[0].batch_size
    args, kwargs = map_batched(Batched.merge, (args, kwargs))
    split_first = functools.partial(Batched.split, dim=0, batch_size=batch_size)
    return map_tensors(split_first, op(*args, **kwargs))


def update_first(op: OpOverload, target: Batched, /, *args: Any, **kwargs: Any) -> Any:
    if any(operand.ndim > target.ndim for operand in operands_of(args, kwargs)):
        return refuse(op, target, *args, **kwargs)

    def align(x: Batched) -> Tensor:
        # Beside a batch of 0-d targets, a 0-d operand would lose its say in type promotion.
        stays = x.is_shared and (target.ndim or x.device != target.device)
        return x.value if stays else x.move(ndim=target.ndim)

    args, kwargs = map_batched(align, (args, kwargs))
    op(target.move(), *args, **kwargs)
    return None


def add_leading_dim(ndim: int, op: OpOverload, x: Batched, /, *args: Any, **kwargs: Any) -> Any:
    if x.ndim < ndim:
        return refuse(op, x, *args, **kwargs)
    args, kwargs = map_batched(Batched.expand, (args, kwargs))
    return map_tensors(Batched, op(x.expand(), *args, **kwargs))


def by_definition(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return per_sample(functools.partial(dispatcher.decompose, op), *args, **kwargs)


def by_decomposition(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    decomposition = dispatcher.python_decomposition(op)
    assert decomposition is not None
    return per_sample(decomposition, *args, **kwargs)
