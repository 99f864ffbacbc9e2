"""Every way to batch one per-sample call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules._torch import dispatcher
from batchrules._torch.dispatcher import OpOverload, OpOverloadPacket
from batchrules.core.ops import overloads, suggest
from batchrules.core.signature import signature
from batchrules.testing.checks import check_nested, name_of
from batchrules.testing.slices import distinct_slices

_SIZE, _OUTER_SIZE = 3, 2
SLICES = _SIZE * _OUTER_SIZE
# Beyond this many tensors, only the subsets of at most two and of all but one are tried.
_MOST_FOR_ALL_SUBSETS = 6


class Layout(NamedTuple):
    """How one tensor is batched: where (as a share of its rank) by each vmap, outermost first."""

    places: tuple[float | None, ...]
    strided: bool = False


def check_rule(
    op: Any, /, *example: Any, rtol: float | None = None, atol: float | None = None, **kwargs: Any
) -> None:
    """Raise AssertionError unless vmap of ``op`` equals the loop, however it is batched.

    ``op`` is an op, an op's name or any function, and ``op(*example, **kwargs)`` is one
    per-sample call. Slices are variations of the example. Tried with the fallback off: each
    subset of batched tensors; batch dims first, last and mixed; batch sizes 0, 1 and 3;
    non-contiguous inputs; and two vmaps with the tensors at different levels.
    To keep a tensor out of the batching, close over it.
    """
    op = _callable(op)
    leaves, spec = pytree.tree_flatten((example, kwargs))
    positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    if not positions:
        raise ValueError("check_rule needs an example call with at least one tensor")
    wanted = _output_mask(op, example, kwargs)

    def call(*tensors: Tensor) -> Any:
        filled = dict(zip(positions, tensors, strict=True))
        args, kwargs = pytree.tree_unflatten([filled.get(i, x) for i, x in enumerate(leaves)], spec)
        result = op(*args, **kwargs)
        return result if wanted is None else list(itertools.compress(result, wanted))

    tensors = [leaves[i].detach() for i in positions]
    written = written_by(call, tensors)
    versions = distinct_slices(call, tensors, SLICES)
    for sizes, layouts in batchings(len(tensors), written):
        built = [build_batch(v, sizes, layout) for v, layout in zip(versions, layouts, strict=True)]
        args, dims = zip(*built, strict=True)
        levels = list(zip(*dims, strict=True))
        compare = functools.partial(
            check_nested, call, args, levels, name=name_of(op), rtol=rtol, atol=atol
        )
        with dispatcher.fallback_disabled():
            if 0 in sizes:
                _check_empty_batch(compare, lambda *_: call(*map(dense_copy, tensors)))
            else:
                compare()


def _check_empty_batch(compare: Callable[..., None], example: Callable[..., Any]) -> None:
    """Zeros may not be valid input, so the example gives the shapes. Where those depend on the
    data, an empty batch has none, and the shapes are those for zeros, as in ``loop``."""
    try:
        compare(reference=example)
    except AssertionError as failure:
        try:
            compare()
        except Exception:
            raise failure from failure.__cause__


def _callable(op: Any) -> Callable[..., Any]:
    if not isinstance(op, str):
        return dispatcher.as_op(op)  # type: ignore[return-value]
    found = overloads(op)
    if not found:
        raise ValueError(f"there is no op {op!r}.{suggest(op)}")
    return found[0] if len(found) == 1 else found[0].overloadpacket


def _output_mask(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[bool] | None:
    """What a backward op returns for a masked-out gradient is unspecified."""
    for overload in overloads(op) if isinstance(op, OpOverload | OpOverloadPacket) else ():
        for slot, name in signature(overload).names.items():
            if name == "output_mask":
                return (
                    args[slot] if isinstance(slot, int) and slot < len(args) else kwargs.get(name)
                )
    return None


def dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def written_by(call: Callable[..., Any], tensors: list[Tensor]) -> set[int]:
    """Which tensors the call writes to. Those can never be shared."""
    with torch.inference_mode(False):
        copies = [dense_copy(tensor) for tensor in tensors]
        call(*copies)
    return {
        i
        for i, (copy, tensor) in enumerate(zip(copies, tensors, strict=True))
        if copy._version or not torch.equal(copy[copy == copy], tensor[tensor == tensor])
    }


def _subsets(count: int) -> Iterator[set[int]]:
    for size in range(count, 0, -1):
        if count <= _MOST_FOR_ALL_SUBSETS or size <= 2 or size >= count - 1:
            yield from map(set, itertools.combinations(range(count), size))


def batchings(count: int, written: set[int]) -> Iterator[tuple[tuple[int, ...], list[Layout]]]:
    """The batch size of each vmap, and a layout per tensor."""
    everything = range(count)
    mixed, remixed = [(0.0, 1.0, 0.5)[i % 3] for i in everything], [0.5, 0.0] * count
    for subset in (subset for subset in _subsets(count) if written <= subset):
        for size, places, strided in (
            (_SIZE, [0.0] * count, False),
            (_SIZE, [1.0] * count, False),
            (_SIZE, mixed, False),
            (_SIZE, remixed, True),
            (1, mixed, False),
            (0, [0.0] * count, False),
        ):
            yield (
                (size,),
                [Layout((places[i] if i in subset else None,), strided) for i in everything],
            )
        others = (set(everything) - subset | written) or subset
        for outer in (others,) if others == set(everything) else (others, set(everything)):
            yield (
                (_OUTER_SIZE, _SIZE),
                [
                    Layout((mixed[i] if i in outer else None, remixed[i] if i in subset else None))
                    for i in everything
                ],
            )


def build_batch(
    versions: list[Tensor], sizes: tuple[int, ...], layout: Layout
) -> tuple[Tensor, list[int | None]]:
    """One batched argument, and its in_dim for each vmap."""
    pool = itertools.cycle(versions)

    def stack(depth: int) -> tuple[Tensor, list[int | None]]:
        if depth == len(sizes):
            return next(pool), []
        place = layout.places[depth]
        parts = [stack(depth + 1) for _ in range(1 if place is None else max(sizes[depth], 1))]
        first, dims = parts[0]
        if place is None:
            return first, [None, *dims]
        dim = int(place * first.dim() + 0.5)
        return torch.stack([part for part, _ in parts], dim).narrow(dim, 0, sizes[depth]), [
            dim,
            *dims,
        ]

    batch, dims = stack(0)
    return (torch.stack([batch, batch], -1)[..., 0] if layout.strided else batch), dims
