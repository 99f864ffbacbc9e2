"""One-line rules for whole classes of ops.

Each pattern serves only the overloads that the running torch has no rule for, unless it is told
to ``replace`` them.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from batchrules._torch import dispatcher, layers
from batchrules._torch.dispatcher import OpOverload
from batchrules.core.batched import Batched, split
from batchrules.core.ops import OpLike, lacking, overloads
from batchrules.core.promotion import first_slice
from batchrules.core.registry import Function, rule_for_each
from batchrules.core.results import map_batched, map_instances


def pointwise(*ops: OpLike, replace: bool = False) -> None:
    """The op broadcasts its tensors and works element by element."""
    rule_for_each(*_chosen(ops, replace))(broadcast_batch)


def in_place(*ops: OpLike, replace: bool = False) -> None:
    """The op broadcasts its other tensors to the first, and updates that element by element."""
    rule_for_each(*_chosen(ops, replace))(_update_first)


def takes_leading_dims(*ops: OpLike, ndim: int = 0, replace: bool = False) -> None:
    """The op works on the last ``ndim`` dims. Its tensors, results too, agree in those before."""
    rule_for_each(*_chosen(ops, replace))(functools.partial(_add_leading_dim, ndim))


def merges_into_first_dim(*ops: OpLike, replace: bool = False) -> None:
    """Every tensor, results too, has the same first dim, whose entries are independent."""
    rule_for_each(*_chosen(ops, replace))(merge_first_dim)


def composite(*ops: OpLike, replace: bool = False, takes_empty_batch: bool = False) -> None:
    """The op's C++ definition is in terms of ops that batch well.

    ``takes_empty_batch`` is for an op that would refuse the zeros that stand in for no slices.
    """
    rule_for_each(*_chosen(ops, replace), takes_empty_batch=takes_empty_batch)(_composite)


def decomposes(*ops: OpLike, replace: bool = False) -> None:
    """PyTorch's Python decomposition of the op is sound, and is in ops that batch well."""
    chosen = filter(dispatcher.python_decomposition, _chosen(ops, replace))
    rule_for_each(*chosen)(_decomposition)


def per_sample_rule(*ops: OpLike, replace: bool = False) -> Callable[[Function], Function]:
    """Decorate a function of one sample that computes the op in ops that batch well.

    Unlike a rewrite, it runs only for batched arguments, and the op keeps its own derivative.
    """

    def register(function: Function) -> Function:
        def run(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
            return per_sample(function, *args, **kwargs)

        run.__name__ = function.__name__
        rule_for_each(*_chosen(ops, replace))(run)
        return function

    return register


def per_sample(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """From inside a rule, map ``function`` over the ``Batched`` arguments: a light vmap."""
    batch_size = operands_of(args, kwargs)[0].batch_size
    with layers.vmap_level(batch_size) as level:

        def wrap(x: Batched) -> Tensor:
            return x.value if x.dim is None else layers.wrap(x.value, x.dim, level)

        args, kwargs = map_batched(wrap, (args, kwargs))
        result = function(*args, **kwargs)
        return map_instances(
            Tensor, lambda t: Batched(*layers.unwrap(t, level), batch_size), result
        )


def refuse(op: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Raise what ``op`` raises for one slice: for bad input that would pass once it is batched.

    If the op takes the slice after all, the result is ``NotImplemented``.
    """
    args, kwargs = map_batched(first_slice, (args, kwargs))
    op(*args, **kwargs)
    return NotImplemented


@contextlib.contextmanager
def merged_for_writing(target: Batched, dim: int) -> Iterator[Tensor]:
    """``target.merge(dim)``. Where that is a copy, the end of the block writes it back."""
    dim = target.physical_dim(dim) - 1
    merged = target.merge(dim)
    yield merged
    apart = target.move(dim)
    (count, size), (outer, inner) = apart.shape[dim : dim + 2], apart.stride()[dim : dim + 2]
    if not (count == 1 or size == 1 or outer == size * inner):
        apart.copy_(merged.view_as(apart))


def operands_of(*nested: Any) -> list[Batched]:
    found: list[Batched] = []
    map_batched(found.append, nested)
    return found


def broadcast_batch(op: Function, /, *args: Any, **kwargs: Any) -> Any:
    ndim = max(operand.ndim for operand in operands_of(args, kwargs))
    # A shared operand stays as it is: it broadcasts, and a 0-d one may live on another device.
    args, kwargs = map_batched(
        lambda x: x.value if x.is_shared else x.move(ndim=ndim), (args, kwargs)
    )
    return map_instances(Tensor, Batched, op(*args, **kwargs))


def merge_first_dim(op: Function, /, *args: Any, **kwargs: Any) -> Any:
    operands = operands_of(args, kwargs)
    if not all(operand.ndim for operand in operands):
        return refuse(op, *args, **kwargs)
    batch_size = operands[0].batch_size
    args, kwargs = map_batched(Batched.merge, (args, kwargs))
    split_first = functools.partial(split, dim=0, batch_size=batch_size)
    return map_instances(Tensor, split_first, op(*args, **kwargs))


def _update_first(op: OpOverload, target: Batched, /, *args: Any, **kwargs: Any) -> Any:
    if any(operand.ndim > target.ndim for operand in operands_of(args, kwargs)):
        return refuse(op, target, *args, **kwargs)

    def align(x: Batched) -> Tensor:
        # Beside a batch of 0-d targets, a 0-d operand would lose its say in type promotion.
        stays = x.is_shared and (target.ndim or x.device != target.device)
        return x.value if stays else x.move(ndim=target.ndim)

    args, kwargs = map_batched(align, (args, kwargs))
    op(target.move(), *args, **kwargs)
    return None


def _add_leading_dim(ndim: int, op: OpOverload, x: Batched, /, *args: Any, **kwargs: Any) -> Any:
    if x.ndim < ndim:
        return refuse(op, x, *args, **kwargs)
    args, kwargs = map_batched(Batched.expand, (args, kwargs))
    return map_instances(Tensor, Batched, op(x.expand(), *args, **kwargs))


def _composite(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return per_sample(functools.partial(dispatcher.decompose, op), *args, **kwargs)


def _decomposition(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    decomposition = dispatcher.python_decomposition(op)
    assert decomposition is not None
    return per_sample(decomposition, *args, **kwargs)


def _chosen(targets: tuple[OpLike, ...], replace: bool) -> list[OpOverload]:
    return [op for target in targets for op in overloads(target)] if replace else lacking(*targets)
