"""``EmbeddingBag``. The slices' bags follow one another, and so do their tables if those differ."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules.authoring import (
    TORCH_RELEASE,
    Batched,
    Family,
    OpOverload,
    ask,
    aten,
    per_sample,
    require,
)
from batchrules.rules.indexing.indices import slice_numbers

family = Family("embedding_bag")

_SUM, _MAX = 0, 2
_NO_PADDING = -1


@family.rule(
    aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only, with_op=True
)
def embedding_bag(
    op: OpOverload,
    weight: Batched,
    indices: Batched,
    offsets: Batched,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Batched | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> tuple[Batched, ...]:
    """Returns the bags, each index's bag, each bag's size, and where each maximum came from."""
    index_dtype = _checked_index_dtype(weight, indices, offsets, include_last_offset)
    size, rows = weight.batch_size, weight.shape[0]
    padding = _padding_row(op, padding_idx, rows)
    bags = offsets.shape[0] - include_last_offset
    # An index after the last offset goes to a spare bag if the kernel would skip it.
    has_spare = include_last_offset and _skips_tail(weight, mode, padding)
    starts = _merged_offsets(offsets, bags + has_spare, indices.shape[0])

    if scale_grad_by_freq and ask.records_grad(weight.value):
        weight, indices, padding = _with_scaled_gradient(weight, indices, mode, padding)
    # Where a transform hides ``requires_grad``, PyTorch takes a kernel that has no backward.
    if ask.records_grad(
        weight.value, None if per_sample_weights is None else per_sample_weights.value
    ):
        op, padding_idx = aten._embedding_bag.default, padding
    table, picks = _table_and_picks(weight, indices, padding)
    arguments = [table, picks, starts, False, mode, sparse and weight.is_shared]
    arguments += [per_sample_weights and per_sample_weights.merge(), False]
    if op is not aten.embedding_bag.default:
        arguments.append(None if padding_idx is None else padding)
    output, bag_of, bag_size, winners = (Batched.split(t, 0, size).value for t in op(*arguments))

    if has_spare:
        # As on the fast path, no index's bag is given. The backward finds them from the offsets.
        output, bag_of = output[:, :bags].contiguous(), bag_of[:, :0]
    if mode == _MAX:
        winners = winners.fmod(rows)
    details = bag_of - _starts(bag_of, bags), bag_size, winners
    return Batched(output), *(Batched(detail.to(index_dtype)) for detail in details)


@family.rewrite(aten.embedding_bag, with_op=True)
def with_outer_gradient(op: OpOverload, weight: Tensor, *args: Any) -> Any:
    """If the innermost transform wants no gradient, PyTorch takes a kernel that has no backward."""
    options, per_sample_weights, padding_idx = args[:7], args[5], (*args, None)[7]
    if ask.transforms()[-1] == "Vmap" or ask.is_differentiated(weight) or weight.dim() != 2:
        return NotImplemented
    if not ask.records_grad(weight, per_sample_weights):
        return NotImplemented
    return aten._embedding_bag(weight, *options, _padding_row(op, padding_idx, weight.size(0)))


@family.rule(aten._embedding_bag_backward)
def table_backward(
    grad: Batched,
    indices: Batched,
    offsets: Batched,
    bag_of: Batched,
    bag_size: Batched,
    winners: Batched,
    rows: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Batched | None,
    padding: int,
) -> Batched:
    """The result is dense even if ``sparse`` is set: vmap cannot hold a sparse tensor."""
    size = grad.batch_size
    grads, starts, bags = _merged_bags(grad, indices, offsets, bag_of)
    merged = aten._embedding_bag_backward(
        grads,
        _stacked_rows(indices, rows, padding),
        starts,
        bags,
        # With include_last_offset, CUDA gives one size more than there are bags.
        bag_size.expand()[:, : grad.shape[0]].flatten().long().contiguous(),
        _stacked_rows(winners, rows, _NO_PADDING) if mode == _MAX else winners.merge(),
        size * rows,
        False,
        mode,
        False,
        per_sample_weights and per_sample_weights.merge(),
        padding,
    )
    result = Batched.split(merged, 0, size)
    if scale_grad_by_freq:
        return Batched(result.value / _frequencies(indices, rows).unsqueeze(2))
    return result


@family.rule(aten._embedding_bag_per_sample_weights_backward)
def per_sample_weights_backward(
    grad: Batched,
    weight: Batched,
    indices: Batched,
    offsets: Batched,
    bag_of: Batched,
    mode: int,
    padding: int,
) -> Batched:
    grads, starts, bags = _merged_bags(grad, indices, offsets, bag_of)
    merged = aten._embedding_bag_per_sample_weights_backward(
        grads, *_table_and_picks(weight, indices, padding), starts, bags, mode, padding
    )
    return Batched.split(merged, 0, grad.batch_size)


def _checked_index_dtype(
    weight: Batched, indices: Batched, offsets: Batched, include_last_offset: bool
) -> torch.dtype:
    """The kernel's own checks see only the merged operands, which hide these faults."""
    dtype = torch.promote_types(indices.dtype, offsets.dtype)
    if (weight.ndim, indices.ndim, offsets.ndim) != (2, 1, 1):
        raise RuntimeError("embedding_bag expects a 2-d weight, 1-d indices and 1-d offsets")
    if dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"embedding_bag expects int32 or int64 indices, but got {dtype}")
    if include_last_offset and offsets.shape[0] == 0:
        raise RuntimeError("embedding_bag: include_last_offset needs at least one offset")
    starts = offsets.move()
    end = starts.new_full((starts.size(0), 1), indices.shape[0])
    require(starts[:, :1] == 0, "embedding_bag: offsets[0] has to be 0")
    require(
        starts <= torch.cat([starts, end], 1)[:, 1:],
        "embedding_bag: offsets must not decrease, nor be greater than the input's length",
    )
    return dtype


def _padding_row(op: OpOverload, padding_idx: int | None, rows: int) -> int:
    """The public op counts a negative index from the end. Its kernels take -1 for none."""
    if padding_idx is None:
        return _NO_PADDING
    if op is not aten.embedding_bag.padding_idx:
        return padding_idx
    if not -rows <= padding_idx < rows:
        raise RuntimeError(f"padding_idx must be within the {rows} embeddings, got {padding_idx}")
    return padding_idx % rows


def _skips_tail(weight: Batched, mode: int, padding: int) -> bool:
    """Whether the kernel ends the last bag at the last offset, and not at the last index.

    Only the CPU's fast path for sums does.
    """
    is_fast = weight.device.type == "cpu" and weight.dtype != torch.float64
    return is_fast and mode == _SUM and padding == _NO_PADDING


def _starts(like: Tensor, stride: int) -> Tensor:
    """Where each slice begins once they are merged, to broadcast against ``like``."""
    return slice_numbers(Batched(like), like.dim()) * stride


def _merged_offsets(offsets: Batched, count: int, length: int) -> Tensor:
    starts = offsets.expand()[:, :count]
    return (starts + _starts(starts, length)).flatten()


def _stacked_rows(indices: Batched, rows: int, padding: int) -> Tensor:
    """Indices into the slices' tables laid end to end. The first table's padding row serves all.

    A negative index stays as it is, for the kernel to refuse.
    """
    local = indices.expand()
    require(local < rows, "embedding_bag: an index is not in the range of the embeddings")
    moves = (local >= 0) & (local != padding)
    return (local + moves * _starts(local, rows)).flatten(0, 1)


def _table_and_picks(weight: Batched, indices: Batched, padding: int) -> tuple[Tensor, Tensor]:
    if weight.is_shared:
        return weight.value, indices.merge().long().contiguous()
    return weight.merge(), _stacked_rows(indices, weight.shape[0], padding)


def _merged_bags(
    grad: Batched, indices: Batched, offsets: Batched, bag_of: Batched
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient, the offsets and each index's bag, for a backward kernel."""
    grads, bags = grad.expand(), bag_of.expand()
    if bag_of.shape[0] == 0 and offsets.shape[0] > grad.shape[0]:
        # The kernel will find the bags from the offsets, the spare bag among them.
        grads = F.pad(grads, (0, 0, 0, 1))
    starts = _merged_offsets(offsets, grads.size(1), indices.shape[0])
    return grads.flatten(0, 1), starts, (bags + _starts(bags, grads.size(1))).flatten()


def _with_scaled_gradient(
    weight: Batched, indices: Batched, mode: int, padding: int
) -> tuple[Batched, Batched, int]:
    """The same bags. A derivative outside this vmap must count frequencies slice by slice."""
    words, count = indices, indices.shape[0]
    is_compact = mode != _MAX and 0 < count < weight.shape[0]
    if is_compact:
        weight, indices = _rows_in_use(weight, indices)
    fixed = weight.expand().detach()
    zeros = (weight.expand() - fixed).nan_to_num()
    scaled = Batched(fixed + zeros / _frequencies(indices, weight.shape[0]).unsqueeze(2))
    if is_compact and padding != _NO_PADDING:
        return scaled, Batched(indices.value.masked_fill(words.move() == padding, count)), count
    return scaled, indices, padding


def _rows_in_use(weight: Batched, indices: Batched) -> tuple[Batched, Batched]:
    """For each slice, a table of the rows that it reads, in their order, and a spare last one."""
    ordered, order = indices.expand().long().sort(1)
    ranks = (ordered.diff(dim=1, prepend=ordered[:, :1]) != 0).cumsum(1)
    words = F.pad(torch.zeros_like(ordered).scatter(1, ranks, ordered), (0, 1))
    tables = per_sample(F.embedding, Batched(words), weight)
    return tables, Batched(torch.zeros_like(ranks).scatter(1, order, ranks))


def _frequencies(indices: Batched, rows: int) -> Tensor:
    """For each slice and row, what ``scale_grad_by_freq`` divides the gradient by."""
    picks = indices.expand().long()
    counts = picks.new_zeros(picks.size(0), rows).scatter_add(1, picks, torch.ones_like(picks))
    if TORCH_RELEASE < (2, 14) and picks.is_cpu and picks.size(1):
        # That kernel gives the k-th distinct index the count of the k-th sorted one.
        ranks = ((counts > 0).cumsum(1) - 1).clamp(min=0)
        counts = counts.gather(1, picks.sort(1).values.gather(1, ranks))
    return counts.clamp(min=1)
