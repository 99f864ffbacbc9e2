"""The calls for which PyTorch, seeing only one sample, would pick a kernel that cannot serve."""

from typing import Any

from torch import Tensor

from batchrules._torch import layers
from batchrules._torch.dispatcher import OpOverload
from batchrules.core.ops import aten
from batchrules.core.registry import rewrite, rewrite_for_each
from batchrules.core.signature import signature
from batchrules.rules._attention import unfused_attention


@rewrite(aten.scaled_dot_product_attention)
def attention_unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    **options: Any,
) -> Any:
    """Spell attention out where batching hides that the mask needs a gradient, and for dropout
    that no fused kernel serves. PyTorch's own unfused dropout draws in place, and so raises."""
    hides_grad = mask is not None and not mask.requires_grad and layers.records_grad(mask)
    drops_unfused = dropout_p > 0 and layers.under_vmap() and not _can_fuse_dropout(query, key)
    if not (hides_grad or drops_unfused):
        return NotImplemented
    return unfused_attention(query, key, value, mask, dropout_p, is_causal, **options)


@rewrite_for_each(
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
)
def fused_dropout_guard(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """For direct calls of a kernel, whose rule cannot see its vmap's randomness."""
    named = dict(zip(signature(op).names.values(), args, strict=False))
    if named["dropout_p"] > 0 and not _draws_per_slice(*args[:3]):
        raise RuntimeError(
            f"vmap: dropout in {op.name()} needs randomness='different' and a batched query, key "
            "or value. F.scaled_dot_product_attention serves the other cases."
        )
    return op(*args, **kwargs)


def _can_fuse_dropout(query: Tensor, key: Tensor) -> bool:
    return query.device.type != "cpu" and _draws_per_slice(query, key)


def _draws_per_slice(*tensors: Tensor) -> bool:
    """Whether every vmap wants different draws, and batches one of the tensors."""
    batched = set().union(*map(layers.batch_levels, tensors))
    return all(
        randomness == "different" and level in batched
        for level, randomness in layers.vmap_randomness().items()
    )
