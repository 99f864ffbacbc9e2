"""CPU stand-ins for flash attention on packed sequences, as ``varlen_attn`` calls it."""

import itertools

import torch

from tools.attention_stand_ins import LONGEST_AXIS
from tools.stand_ins import demand, stand_ins


def packed_attention():
    return stand_ins(_flash_attention_forward=_forward, _flash_attention_backward=_backward)


def _forward(q, k, v, bounds_q, bounds_k, max_q, max_k, _p, is_causal, _debug, scale=None, **_):
    out, lse = torch.full_like(q, torch.nan), q.new_full((q.size(1), len(q)), torch.nan)
    for rows, keys in _sequences(q, k, v, bounds_q, bounds_k, max_q, max_k):
        scores = _scores(q[rows], k[keys], is_causal, scale)
        out[rows] = torch.einsum("hqk,khe->qhe", scores.softmax(-1), v[keys])
        lse[:, rows] = scores.logsumexp(-1)
    state = torch.zeros(2, dtype=torch.uint64)
    return out, lse, state, state.clone(), q.new_empty(0)


def _backward(
    grad, q, k, v, out, lse, bounds_q, bounds_k, max_q, max_k, _p, is_causal, *_, scale=None, **__
):
    demand(lse.is_contiguous() and out.stride(-1) == 1, "dense statistics")
    by_q, by_k, by_v = (torch.full_like(x, torch.nan) for x in (q, k, v))
    for rows, keys in _sequences(q, k, v, bounds_q, bounds_k, max_q, max_k):
        weights = (_scores(q[rows], k[keys], is_causal, scale) - lse[:, rows, None]).exp()
        by_weights = torch.einsum("qhe,khe->hqk", grad[rows], v[keys])
        centred = by_weights - (grad[rows] * out[rows]).sum(-1).T[..., None]
        by_scores = weights * centred * (scale or q.size(-1) ** -0.5)
        by_q[rows] = torch.einsum("hqk,khe->qhe", by_scores, k[keys])
        by_k[keys] = torch.einsum("hqk,qhe->khe", by_scores, q[rows])
        by_v[keys] = torch.einsum("hqk,qhe->khe", weights, grad[rows])
    return by_q, by_k, by_v


def _sequences(q, k, v, bounds_q, bounds_k, max_q, max_k):
    """The kernels write nothing outside these."""
    demand(all(x.dim() == 3 and x.stride(-1) == 1 for x in (q, k, v)), "3-d, dense rows")
    demand(len(bounds_q) == len(bounds_k) <= LONGEST_AXIS + 1, "a smaller grid")
    cuts = []
    for bounds, longest in (bounds_q, max_q), (bounds_k, max_k):
        demand(bounds.dtype == torch.int32 and bounds.is_contiguous(), "dense int32 bounds")
        demand(bounds.diff().max() <= longest, "the greatest length")
        cuts.append([slice(*pair) for pair in itertools.pairwise(bounds.tolist())])
    return zip(*cuts, strict=True)


def _scores(q, k, is_causal, scale):
    scores = torch.einsum("qhe,khe->hqk", q, k) * (scale or q.size(-1) ** -0.5)
    future = torch.ones(len(q), len(k), dtype=torch.bool).triu(1 + len(k) - len(q))
    return scores.masked_fill(future, -torch.inf) if is_causal else scores
