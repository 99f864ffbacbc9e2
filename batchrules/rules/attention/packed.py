"""``varlen_attn``, on sequences that lie end to end. The slices' sequences are more of them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, ask, named_arguments
from batchrules.rules.attention.fused import LONGEST_AXIS

family = Family("attention")

# The dim of each operand that counts tokens, and the operand that each list of bounds cuts.
_TOKENS = {"query": 0, "key": 0, "value": 0, "out": 0, "grad_out": 0, "lse": 1, "grad_lse": 1}
_BOUNDS = {"cu_seq_q": "query", "cu_seq_k": "key"}
# What the backward takes from the forward: its tensors, its results, and its options.
_SAVED = ("query", "key", "value", *_BOUNDS, "out", "lse", "rng_state")
_FOR_BACKWARD = ("max_q", "max_k", "is_causal", "scale", "window_size", "backend")
_OPS: Any = torch.ops.torch_attn


@family.rule("torch_attn::_varlen_attn", "torch_attn::_varlen_attn_backward", with_op=True)
def packed_attention(op: OpOverload, *args: Any) -> Any:
    named = named_arguments(op, *args)
    operands = {name: x for name, x in named.items() if isinstance(x, Batched)}
    if not _can_join(operands):
        return NotImplemented
    for name, x in operands.items():
        if name in _TOKENS:
            named[name] = x.merge(_TOKENS[name]).contiguous()
        elif name in _BOUNDS:
            named[name] = _joined(x, operands[_BOUNDS[name]].shape[0])
        else:  # The random state, which is never used: there is no dropout.
            named[name] = x.move()[0]
    results, count = op(*named.values()), operands["query"].batch_size
    if "out" in named:
        return tuple(Batched.split(gradient, 0, count) for gradient in results)
    out, lse, state = results
    return Batched.split(out, 0, count), Batched.split(lse, 1, count), Batched(state, None)


def _can_join(operands: dict[str, Batched]) -> bool:
    """Not with a cache of keys, with tokens outside every sequence, or past the launch grid."""
    query = operands["query"]
    return (
        _BOUNDS.keys() <= operands.keys() <= {*_TOKENS, *_BOUNDS, "rng_state"}
        and query.ndim == 3
        and operands["key"].shape[:1] == operands["value"].shape[:1]
        and operands["cu_seq_q"].shape == operands["cu_seq_k"].shape
        and all(_cover(operands[bounds], operands[cut]) for bounds, cut in _BOUNDS.items())
        and query.batch_size * (operands["cu_seq_q"].shape[0] - 1) <= LONGEST_AXIS
    )


def _cover(bounds: Batched, tokens: Batched) -> bool:
    if bounds.ndim != 1 or bounds.shape[0] < 2 or tokens.ndim != 3:
        return False
    rows = bounds.move()
    return ask.extremes((rows[:, 0] == 0) & (rows[:, -1] == tokens.shape[0])) == (True, True)


def _joined(bounds: Batched, length: int) -> Tensor:
    starts = torch.arange(bounds.batch_size, dtype=bounds.dtype, device=bounds.device) * length
    ends = bounds.move()[:, 1:] + starts[:, None]
    return torch.cat([starts[:1], ends.flatten()])


@family.rewrite("torch_attn::_varlen_attn", with_op=True)
def differentiable(op: OpOverload, *args: Any) -> Any:
    """The op's own formula serves plain autograd, but raises under ``torch.func``."""
    named = named_arguments(op, *args)
    is_recorded = ask.derivative_order() and ask.records_grad(*args[:3])
    has_cache = named.get("seqused_k") is not None or named.get("block_table") is not None
    if not is_recorded or has_cache or named.get("return_lse"):
        return NotImplemented
    # Without the copies, ``apply`` lets outer levels record even in their ``no_grad`` blocks.
    tensors = [named.pop(name).clone() for name in _SAVED[:5]]
    return _Attend.apply(_Options(named), *tensors)


@dataclass(frozen=True)
class _Options:
    """One leaf to the transforms, which would look into a dict."""

    named: dict[str, Any]


class _Attend(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(options: _Options, *tensors: Tensor) -> Any:
        return _OPS._varlen_attn(*tensors, **options.named)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.options = inputs[0]
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*inputs[1:], *output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, *_PullBack.apply(ctx.options, grads[0], *ctx.saved_tensors), None, None


class _PullBack(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(options: _Options, grad: Tensor, *saved: Tensor) -> Any:
        shared = {name: value for name, value in options.named.items() if name in _FOR_BACKWARD}
        return _OPS._varlen_attn_backward(grad, **dict(zip(_SAVED, saved, strict=True)), **shared)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError("varlen_attn has no second derivative")
