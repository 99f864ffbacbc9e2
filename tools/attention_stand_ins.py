"""CPU stand-ins for the CUDA attention kernels, with the layouts that those demand and return.

Like the real kernels, the backward ones draw their dropout again from the saved seed, by position.
"""

import math

import torch
import torch.nn.functional as F

from tools.stand_ins import demand, stand_ins

# N and the heads lie on axes of the launch grid.
LONGEST_AXIS = 65535


def cuda_attention():
    return stand_ins(
        _scaled_dot_product_flash_attention=_flash,
        _scaled_dot_product_flash_attention_backward=_flash_backward,
        _scaled_dot_product_efficient_attention=_efficient,
        _scaled_dot_product_efficient_attention_backward=_efficient_backward,
        _scaled_dot_product_cudnn_attention=_cudnn,
        _scaled_dot_product_cudnn_attention_backward=_cudnn_backward,
    )


def _flash(q, k, v, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    out, lse, seed = _forward(q, k, v, None, dropout_p, is_causal, scale)
    return out, lse, None, None, q.size(2), k.size(2), seed, seed.clone(), q.new_empty(0)


def _flash_backward(
    grad, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, dropout_p, is_causal, seed, _, scale=None
):
    lse = _read_as(lse, torch.empty(lse.shape).stride())
    return _backward(grad, q, k, v, None, out, lse, seed, dropout_p, is_causal, scale)[:3]


def _efficient(q, k, v, bias, with_lse, dropout_p=0.0, is_causal=False, *, scale=None):
    _require_aligned(bias, q, k)
    out, lse, seed = _forward(q, k, v, bias, dropout_p, is_causal, scale)
    lse = F.pad(lse, (0, -q.size(2) % 32)) if with_lse else lse[..., :0].clone()
    return out.transpose(1, 2).contiguous().transpose(1, 2), lse, seed, seed.clone()


def _efficient_backward(
    grad, q, k, v, bias, out, lse, seed, _, dropout_p, wanted, is_causal=False, *, scale=None
):
    _require_aligned(bias, q, k)
    lse = lse.narrow(2, 0, q.size(2))
    # The real kernel does this in half precision only.
    out = _read_as(out, (*out.stride()[:2], out.size(1) * out.size(3), 1))
    *grads, bias_grad = _backward(grad, q, k, v, bias, out, lse, seed, dropout_p, is_causal, scale)
    return *grads, bias_grad if wanted[3] else None


def _cudnn(q, k, v, bias, with_lse, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    out, lse, seed = _forward(q, k, v, bias, dropout_p, is_causal, scale)
    lse = lse.unsqueeze(-1) if with_lse else None
    return out, lse, None, None, q.size(2), k.size(2), seed, seed.clone(), None


def _cudnn_backward(
    grad, q, k, v, out, lse, seed, _, bias, cum_q, cum_k, max_q, max_k, p, is_causal, scale=None
):
    return _backward(grad, q, k, v, bias, out, lse.squeeze(-1), seed, p, is_causal, scale)[:3]


def _forward(q, k, v, bias, dropout_p, is_causal, scale):
    demand(all(x.dim() == 4 and x.stride(-1) == 1 for x in (q, k, v)), "4-d, dense rows")
    demand(max(q.shape[:2]) <= LONGEST_AXIS, "a smaller grid")
    seed = torch.tensor(torch.default_generator.initial_seed())
    scores = _scores(q, k, bias, is_causal, scale)
    kept = scores.softmax(-1) * _dropout(scores, seed, dropout_p)
    return kept @ v, scores.logsumexp(-1), seed


def _backward(grad, q, k, v, bias, out, lse, seed, dropout_p, is_causal, scale):
    demand(all(x.stride(-1) == 1 for x in (q, k, v, out, lse)), "dense rows")
    demand(max(q.shape[:2]) <= LONGEST_AXIS, "a smaller grid")
    weights = (_scores(q, k, bias, is_causal, scale) - lse.unsqueeze(-1)).exp()
    dropout = _dropout(weights, seed, dropout_p)
    bias_grad = weights * (grad @ v.mT * dropout - (grad * out).sum(-1, keepdim=True))
    scaled = bias_grad * _scale(q, scale)
    return scaled @ k, scaled.mT @ q, (weights * dropout).mT @ grad, bias_grad


def _read_as(x, strides):
    """What a kernel sees that takes these strides for granted. Past the storage, this raises."""
    return x.as_strided(x.shape, strides, x.storage_offset())


def _scores(q, k, bias, is_causal, scale):
    scores = q @ k.mT * _scale(q, scale) + (0 if bias is None else bias)
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -math.inf) if is_causal else scores


def _scale(q, scale):
    return q.size(-1) ** -0.5 if scale is None else scale


def _dropout(like, seed, p):
    if p == 0:
        return 1
    draws = torch.rand(like.shape, generator=torch.Generator().manual_seed(int(seed)))
    return (draws >= p).to(like.dtype) / (1 - p)


def _require_aligned(bias, q, k):
    if bias is not None:
        demand(bias.shape == (*q.shape[:3], k.size(2)), "a bias of the scores' shape")
        *outer, last = bias.stride()
        demand(last == 1 and not any(stride % 8 for stride in outer), "an aligned bias")
