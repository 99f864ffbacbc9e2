"""One call of a fused attention kernel for the whole batch.

The kernels take (N, heads, length, features), and both leading dims are independent. So the
batch goes either into N, or in N's place while N goes into the heads.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules.authoring import (
    Batched,
    Family,
    OpOverload,
    ask,
    aten,
    laid_out_like,
    map_tensors,
    named_arguments,
)

family = Family("attention")

# The first of the two dims of (batch, N, heads, ...) that become one.
_BATCH_INTO_N, _N_INTO_HEADS = 0, 1

_PER_HEAD = {"grad_out", "grad_out_", "query", "key", "value", "out", "logsumexp"}
_MASKS = {"attn_mask", "attn_bias"}
# The efficient CUDA kernel takes only a bias whose strides are multiples of this.
_BIAS_ALIGNMENT = 8
# The CUDA kernels put N and the heads on axes of the launch grid, which end here.
LONGEST_AXIS = 65535


@family.rule(
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
    aten._scaled_dot_product_flash_attention_backward,
    aten._scaled_dot_product_efficient_attention_backward,
    aten._scaled_dot_product_cudnn_attention_backward,
    with_op=True,
)
@family.rule(
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
    with_op=True,
    replaces="fails for an empty batch and for a bias that is shared or batched alone, and drops "
    "the log-sum-exp that a backward pass outside the vmap needs",
)
def fused_attention(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(op, *args, **kwargs)
    if not _can_fold(named):
        return NotImplemented
    query, key, value = named["query"], named["key"], named["value"]
    mask = next((named[name] for name in _MASKS if name in named), None)
    mask = None if mask is None else _compact(mask)
    sizes = (query.batch_size, *query.shape[:2])
    # Dropout's draws follow the layout, so it must be the same forward and backward.
    dim = _BATCH_INTO_N if named["dropout_p"] else _cheaper_fold(sizes, query, key, value, mask)
    is_launched = "_for_cpu" not in op.name()
    if is_launched and sizes[1] * sizes[2] > LONGEST_AXIS:
        dim = _BATCH_INTO_N

    for name, operand in named.items():
        if not isinstance(operand, Batched):
            continue
        if name in _PER_HEAD:
            named[name] = _dense_rows(operand.expand().flatten(dim, dim + 1))
        elif name in _MASKS:
            assert mask is not None
            folded = _fold_mask(mask, sizes, dim, aligned=name == "attn_bias")
            named[name] = folded.expand(-1, -1, query.shape[2], key.shape[2])
        else:
            named[name] = operand.value
    # These two take a layout for granted, and read other memory without it.
    if op is aten._scaled_dot_product_flash_attention_backward.default:
        named["logsumexp"] = named["logsumexp"].contiguous()
    elif op is aten._scaled_dot_product_efficient_attention_backward.default:
        named["out"] = named["out"].transpose(1, 2).contiguous().transpose(1, 2)
    if "compute_log_sumexp" in named:
        named["compute_log_sumexp"] |= ask.records_grad(query.value, key.value, value.value, mask)

    def unfold(result: Tensor) -> Batched:
        if result.dim() < 3:  # The random state, or an empty placeholder.
            return Batched(result, None)
        outer = sizes[dim]
        return Batched(result.unflatten(dim, (outer, result.size(dim) // outer)))

    results = _within_grid(op, named) if is_launched else op(**named)
    first, *rest = map_tensors(unfold, results)
    is_forward = "out" not in named
    if op is aten._scaled_dot_product_flash_attention_for_cpu.default:
        first = Batched(laid_out_like(query, first.move()))
    elif is_forward and (_has_heads_inside(results[0]) or _has_heads_inside(query.move())):
        # Folding may have lost the layout in which callers join the heads with a view.
        first = Batched(first.move().transpose(2, 3).contiguous().transpose(2, 3))
    return first, *rest


def _within_grid(op: OpOverload, named: dict[str, Any]) -> Any:
    """One call, or one for each 65535 of N. With dropout those would not share one random state,
    so there the kernel is left to refuse."""
    count = named["query"].size(0)
    if count <= LONGEST_AXIS or named["dropout_p"]:
        return op(**named)
    folded = [name for name in named.keys() & (_PER_HEAD | _MASKS) if named[name] is not None]
    parts = [
        op(**named | {name: named[name][start : start + LONGEST_AXIS] for name in folded})
        for start in range(0, count, LONGEST_AXIS)
    ]
    return tuple(
        torch.cat(column) if isinstance(column[0], Tensor) and column[0].dim() >= 3 else column[0]
        for column in zip(*parts, strict=True)
    )


def _can_fold(named: dict[str, Any]) -> bool:
    operands = {name: x for name, x in named.items() if isinstance(x, Batched)}
    query, key, value = operands["query"], operands["key"], operands["value"]
    is_regular = all(x.ndim == 4 and x.shape[0] == query.shape[0] != 0 for x in (query, key, value))
    is_regular &= "attn_mask" not in operands or operands["attn_mask"].ndim in (2, 4)
    has_one_state = all(x.is_shared or name in _PER_HEAD | _MASKS for name, x in operands.items())
    # A backward kernel draws again, and would give slices that shared one draw different ones.
    shares_a_draw = named["dropout_p"] > 0 and "out" in operands and operands["out"].is_shared
    return is_regular and has_one_state and not shares_a_draw


def _compact(mask: Batched) -> Tensor:
    """The mask as (batch, N, heads, L, S), with size 1 wherever it is broadcast."""
    full = mask.move(ndim=4)
    if ask.records_grad(full):  # Each of the repeated elements has a gradient of its own.
        return full
    return full[tuple(slice(1) if stride == 0 else slice(None) for stride in full.stride())]


def _cheaper_fold(
    sizes: tuple[int, ...], query: Batched, key: Batched, value: Batched, mask: Tensor | None
) -> int:
    """Folding copies what is broadcast along just one of the two dims; copy the less."""
    if sizes[1] == 1:
        return _BATCH_INTO_N
    shapes = [x.move().shape for x in (query, key, value) if x.is_shared]
    shapes += [] if mask is None else [mask.shape]

    def copied(dim: int) -> int:
        return sum(
            math.prod(_filled(shape, sizes, dim))
            for shape in shapes
            if (shape[dim] == 1) != (shape[dim + 1] == 1) and 1 not in sizes[dim : dim + 2]
        )

    return _N_INTO_HEADS if copied(_N_INTO_HEADS) < copied(_BATCH_INTO_N) else _BATCH_INTO_N


def _filled(shape: tuple[int, ...], sizes: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return (*shape[:dim], *sizes[dim : dim + 2], *shape[dim + 2 :])


def _fold_mask(mask: Tensor, sizes: tuple[int, ...], dim: int, aligned: bool) -> Tensor:
    if mask.size(dim) == 1 and mask.size(dim + 1) == 1:
        folded = _dense_rows(mask.squeeze(dim))
    else:
        folded = _dense_rows(mask.expand(_filled(mask.shape, sizes, dim)).flatten(dim, dim + 1))
    if aligned and any(stride % _BIAS_ALIGNMENT for stride in folded.stride()[:-1]):
        length = folded.size(-1)
        padded = F.pad(folded, (0, -length % _BIAS_ALIGNMENT))
        folded = padded.contiguous()[..., :length]
    leading = (*sizes[:dim], sizes[dim] * sizes[dim + 1], *sizes[dim + 2 :])
    return folded.expand(*leading, -1, -1)


def _has_heads_inside(tensor: Tensor) -> bool:
    return tensor.stride(-3) < tensor.stride(-2)


def _dense_rows(tensor: Tensor) -> Tensor:
    """The kernels take any strides but the last."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
