"""The chunked path of ``linear_cross_entropy``.

PyTorch's rule for it is a Python loop, and its derivative does not work under ``torch.func``.
Here the logits still come a chunk of rows at a time, but a backward pass keeps them all.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules.authoring import Family, ask

family = Family("linear_cross_entropy")


@family.rewrite("torch_nn::_linear_cross_entropy_batch_chunked_no_reduction")
def row_losses(x: Tensor, *args: Any) -> Any:
    *operands, ignore_index, chunk_size, _policy, dtype = args
    if _is_constant(x, *operands):
        return NotImplemented
    losses, _ = _losses_and_shares(x, *operands, ignore=ignore_index, rows=chunk_size, dtype=dtype)
    return losses.to(x.dtype)


@family.rewrite("torch_nn::_linear_cross_entropy_batch_chunked")
def reduced_loss(x: Tensor, *args: Any) -> Any:
    *operands, reduction, ignore_index, label_smoothing, chunk_size, _policy, dtype = args[:10]
    if label_smoothing or _is_constant(x, *operands):
        return NotImplemented
    losses, shares = _losses_and_shares(
        x, *operands, ignore=ignore_index, rows=chunk_size, dtype=dtype
    )
    # Not 0-d yet: PyTorch's arithmetic fails on an empty batch of those.
    loss = losses.sum(0, keepdim=True)
    if reduction == "mean":
        loss = loss / shares.sum(0, keepdim=True)
    # The other results are gradients, which only the op's own derivative reads.
    return loss.squeeze(0).to(x.dtype), *(x.new_empty(0) for _ in range(3))


def _is_constant(*tensors: Any) -> bool:
    given = [tensor for tensor in tensors if tensor is not None]
    return ask.is_constant(*given) and not ask.plain_autograd_records(*given)


def _losses_and_shares(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    class_weights: Tensor | None,
    *,
    ignore: int,
    rows: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and what the row adds to the divisor of the mean."""
    if class_weights is not None:
        class_weights = class_weights.to(dtype)

    def chunk(inputs: Tensor, labels: Tensor) -> Tensor:
        logits = F.linear(inputs, weight, bias).to(dtype)
        return F.cross_entropy(logits, labels, class_weights, reduction="none")

    if target.is_floating_point():
        losses = torch.cat(list(map(chunk, x.split(rows), target.to(dtype).split(rows))))
        return losses, torch.ones_like(losses)
    counts = target != ignore
    labels = target * counts
    if class_weights is None:  # Looking a stray label up raises what the op does.
        shares = torch.ones(weight.size(0), dtype=torch.bool, device=x.device).gather(0, labels)
    else:
        shares = class_weights.index_select(0, labels)
    shares = shares * counts
    return torch.cat(list(map(chunk, x.split(rows), labels.split(rows)))) * counts, shares
