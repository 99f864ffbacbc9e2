"""The calls for which PyTorch, seeing only one sample, would pick a kernel that cannot serve."""

from typing import Any

from torch import Tensor

from batchrules.authoring import Family, OpOverload, ask, aten, named_arguments, only
from batchrules.rules.attention.unfused import unfused_attention

family = Family("attention")


@family.rewrite(
    aten.scaled_dot_product_attention,
    when=only.requires_grad("attn_mask") | only.unequal("dropout_p", 0),
)
def attention_unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    **options: Any,
) -> Any:
    """Spell attention out for a mask that needs a gradient, which a transform may hide, and for
    dropout that no fused kernel serves. PyTorch's unfused dropout draws in place, and so raises."""
    hides_grad = mask is not None and ask.records_grad(mask) and not ask.is_differentiated(mask)
    drops_unfused = dropout_p > 0 and ask.under_vmap() and not _can_fuse_dropout(query, key)
    if not (hides_grad or drops_unfused):
        return NotImplemented
    return unfused_attention(query, key, value, mask, dropout_p, is_causal, **options)


@family.rewrite(
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
    with_op=True,
)
def fused_dropout_guard(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """For direct calls of a kernel, whose rule cannot see its vmap's randomness."""
    named = named_arguments(op, *args)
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
    batched = set().union(*map(ask.batch_levels, tensors))
    return all(vmap.randomness == "different" and vmap.level in batched for vmap in ask.vmaps())
