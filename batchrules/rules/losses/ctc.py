"""The CTC loss. Its kernels take a length per sequence, so the batch is just more sequences."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, ask, aten, require

family = Family("ctc")

Lengths = Batched | list[int]

_MEAN, _SUM = 1, 2


@family.rewrite(aten.ctc_loss)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | list[int],
    target_lengths: Tensor | list[int],
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Any:
    """PyTorch's definition reads the lengths, to average by them and to choose cuDNN's kernel."""
    if isinstance(target_lengths, Tensor) and not ask.under_vmap():
        return NotImplemented
    is_one_sequence = log_probs.dim() != 3
    losses, _ = aten._ctc_loss(
        log_probs.unsqueeze(1) if is_one_sequence else log_probs,
        targets.to(log_probs.device, torch.int64),
        input_lengths,
        target_lengths,
        blank,
        zero_infinity,
    )
    if zero_infinity:
        losses = losses.masked_fill(losses == torch.inf, 0)
    if reduction == _MEAN:
        divisors = torch.as_tensor(target_lengths, device=losses.device).flatten().clamp(min=1)
        return (losses / divisors).mean()
    if reduction == _SUM:
        return losses.sum()
    return losses.squeeze(0) if is_one_sequence else losses


@family.rule(aten._ctc_loss, with_op=True, takes_empty_batch=True)
def forward(
    op: OpOverload,
    log_probs: Batched,
    targets: Batched,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int,
    zero_infinity: bool,
) -> tuple[Batched, Batched]:
    """The table of path probabilities is as wide as the longest target of any slice needs."""
    if log_probs.ndim != 3 or targets.ndim not in (1, 2):
        raise RuntimeError(
            "ctc_loss expects 3-d log_probs and 1-d or 2-d targets, but got shapes "
            f"{list(log_probs.shape)} and {list(targets.shape)}"
        )
    size = log_probs.batch_size
    if size == 0:
        no_paths = log_probs.expand().sum(-1, keepdim=True).transpose(1, 2)
        return Batched(no_paths.sum((2, 3))), Batched(no_paths)
    _, count, classes = log_probs.shape
    lengths = torch.as_tensor(_merged_lengths(target_lengths, size), device="cpu")
    _check_targets(targets, lengths, count, classes)
    is_copied = log_probs.is_shared and count > 1 and 0 <= blank < classes
    # The backward kernel needs all classes, for it differentiates a softmax too.
    if is_copied and not ask.records_grad(log_probs.value):
        longest = (ask.extremes(lengths) or (0, 0))[1]
        if 0 < longest < classes - 1 and longest <= targets.shape[-1]:
            labels = _padded(targets, lengths.reshape(size, count), longest).to(log_probs.device)
            log_probs, targets, blank = *_classes_in_use(log_probs.value, labels, blank), 0
    problem = _merged(log_probs, targets, input_lengths, target_lengths)
    losses, paths = op(*problem, blank, zero_infinity)
    return Batched.split(losses, 0, size), Batched.split(paths, 0, size)


@family.rule(aten._ctc_loss_backward, with_op=True, takes_empty_batch=True)
def backward(
    op: OpOverload,
    grad: Batched,
    log_probs: Batched,
    targets: Batched,
    input_lengths: Lengths,
    target_lengths: Lengths,
    losses: Batched,
    paths: Batched,
    blank: int,
    zero_infinity: bool,
) -> Batched:
    size = grad.batch_size
    if size == 0:
        return Batched(torch.zeros_like(log_probs.expand()))
    problem = _merged(log_probs, targets, input_lengths, target_lengths)
    results = losses.merge().contiguous(), paths.merge()  # CUDA's kernel takes dense losses.
    merged = op(grad.merge(), *problem, *results, blank, zero_infinity)
    return Batched.split(merged, 1, size).contiguous()


def _merged(log_probs: Batched, targets: Batched, *lengths: Lengths) -> tuple[Any, ...]:
    return (
        log_probs.merge(1),
        targets.merge().contiguous(),  # The kernels misread concatenated targets with a stride.
        *(_merged_lengths(x, log_probs.batch_size) for x in lengths),
    )


def _merged_lengths(lengths: Lengths, size: int) -> Tensor | list[int]:
    return lengths.expand().flatten() if isinstance(lengths, Batched) else lengths * int(size)


def _padded(targets: Batched, lengths: Tensor, width: int) -> Tensor:
    labels = targets.expand()
    if targets.ndim == 2:
        return labels[..., :width]
    places = (lengths.cumsum(1) - lengths)[..., None] + torch.arange(width, device=lengths.device)
    places = places.clamp(0, labels.size(1) - 1).to(labels.device)
    return labels.gather(1, places.flatten(1)).view(places.shape)


def _classes_in_use(log_probs: Tensor, labels: Tensor, blank: int) -> tuple[Batched, Batched]:
    """For each sequence the blank's column, then its labels', so that no slice copies the rest."""
    _, count, length = labels.shape
    columns = F.pad(labels.long().clamp(0, log_probs.size(2) - 1), (1, 0), value=blank)
    sequences = torch.arange(count, device=labels.device)[:, None]
    # A label that repeats its neighbour must stay equal to it.
    is_new = F.pad(labels.diff() != 0, (1, 0), value=True)
    places = (torch.arange(1, length + 1, device=labels.device) * is_new).cummax(2).values
    return Batched(log_probs[:, sequences, columns], 1), Batched(places)


def _check_targets(targets: Batched, lengths: Tensor, count: int, classes: int) -> None:
    """Refuse what would make the kernels read or write a neighbour's data."""
    labels = targets.expand()
    if lengths.numel() != targets.batch_size * count or (
        targets.ndim == 2 and targets.shape[0] != count
    ):
        raise RuntimeError(f"ctc_loss expects a target and its length for {count} sequences")
    lengths = lengths.reshape(targets.batch_size, count)
    if targets.ndim == 1:
        require(
            lengths.sum(1) == labels.size(1),
            "ctc_loss: target_lengths must add up to the size of the concatenated targets",
        )
    found = ask.extremes(targets.value)
    if found and found[0] >= 0 and found[1] < classes:
        return
    is_valid = (labels >= 0) & (labels < classes)
    if targets.ndim == 2:  # Padding may hold anything.
        places = torch.arange(labels.size(2), device=labels.device)
        is_valid = is_valid | (places >= lengths.to(labels.device).unsqueeze(2))
    require(is_valid, "ctc_loss: a target label is not one of the classes of log_probs")
