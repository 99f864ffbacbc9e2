"""``TransformerEncoder`` in eval mode with a padding mask, which packs rows into a nested tensor.

A nested tensor cannot be batched. A dense one that carries its padding goes through the layers
instead, and ends with the zeros that unpacking puts at padded positions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from batchrules.authoring import Family, ask, aten, map_tensors
from batchrules.rules.attention.fast_path import KEY_PADDING, needs_ordinary_ops

family = Family("attention")


@family.rewrite(aten._nested_tensor_from_mask_left_aligned)
def can_pack(src: Tensor, is_token: Tensor) -> Any:
    """The slices need not agree, since ``_Padded`` also serves those that would not be packed."""
    return True if needs_ordinary_ops() else NotImplemented


@family.rewrite(aten._nested_tensor_from_mask)
def pack(src: Tensor, is_token: Tensor, mask_check: bool) -> Any:
    if not needs_ordinary_ops() or mask_check:
        return NotImplemented
    return _Padded.of(src, ~is_token)


class _Padded(Tensor):
    """Activations, and which of their (N, length) positions are padding."""

    padding: Tensor

    @classmethod
    def of(cls, tensor: Tensor, padding: Tensor) -> _Padded:
        padded = aten.alias(tensor)  # make_fx loses track of what ``as_subclass`` returns.
        padded.__class__ = cls
        padded.padding = padding
        return padded

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        padding = next(x.padding for x in tree_leaves((args, kwargs)) if isinstance(x, cls))

        def call() -> Any:
            if func is Tensor.to_padded_tensor:
                return _unpack(args[0], padding)
            is_attention = func is F.multi_head_attention_forward
            function = functools.partial(_self_attention, padding) if is_attention else func
            return map_tensors(lambda x: cls.of(x, padding), function(*args, **kwargs))

        # Within the base class's handler, instances count as plain tensors.
        return Tensor.__torch_function__(call, ())


def _self_attention(padding: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    """``F.multi_head_attention_forward`` as a nested tensor gets it, which is from the fused op."""
    query, _, _, embed_dim, heads, *in_projection = args[:7]
    x = query.transpose(0, 1)
    tokens = x.masked_fill(padding.unsqueeze(-1), 0)  # A weight of zero would let a NaN through.
    out, weights = aten._native_multi_head_attention(
        *(x, tokens, tokens, embed_dim, heads, *in_projection, *args[-2:], padding),
        need_weights=options["need_weights"],
        average_attn_weights=options["average_attn_weights"],
        mask_type=KEY_PADDING,
    )
    return out.transpose(0, 1), weights


def _unpack(out: Tensor, padding: Tensor) -> Tensor:
    """The encoder does not pack where a gradient is recorded, nor where a token follows padding."""
    if ask.records_grad(out):
        return aten.alias(out)
    has_gap = (padding[:, :-1] & ~padding[:, 1:]).any((0, 1), keepdim=True)
    return out.masked_fill((padding & ~has_gap).unsqueeze(-1), 0)
