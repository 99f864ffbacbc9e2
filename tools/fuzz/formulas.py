"""Fused ops in elementary ones, for the reference.

Plain autograd lacks their higher derivatives, or gets those wrong. At a kink, each formula has the
first derivative that the op has.
"""

import math
import types

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def _power(base, exponent):
    is_zero = base == 0
    return base.masked_fill(is_zero, 1).pow(exponent).masked_fill(is_zero, 0)


def cdist(x, y, p, compute_mode=None):
    if p == 2 and compute_mode == "use_mm_for_euclid_dist":  # It cancels, as the caller has asked.
        squares = x.square().sum(-1, keepdim=True) + y.square().sum(-1).unsqueeze(-2) - 2 * x @ y.mT
        return _power(squares.clamp(min=0), 0.5)
    differences = x.unsqueeze(-2) - y.unsqueeze(-3)
    if p == 1:
        return differences.abs().sum(-1)
    return _power((differences if p == 2 else differences.abs()).pow(p).sum(-1), 1 / p)


def pdist(x, p):
    first, second = torch.triu_indices(len(x), len(x), 1)
    return cdist(x, x, p)[first, second]


def _standardised(x, dims):
    centred = x - x.mean(dims, keepdim=True)
    return centred / (centred.square().mean(dims, keepdim=True) + 1e-5).sqrt()


def layer_norm(x, shape, weight, bias):
    return _standardised(x, tuple(range(-len(shape), 0))) * weight + bias


def group_norm(x, groups, weight, bias):
    grouped = _standardised(x.unflatten(1, (groups, -1)), (2, 3))
    return grouped.flatten(1, 2) * weight[:, None] + bias[:, None]


def batch_norm(x, mean, var, weight, bias, training):
    if not training:  # The CPU kernel's backward misreads a weight that has a stride.
        return (x - mean[:, None]) * (weight / (var + 1e-5).sqrt())[:, None] + bias[:, None]
    F.batch_norm(x.detach(), mean, var, training=True)
    return _standardised(x, (0, 2)) * weight[:, None] + bias[:, None]


def instance_norm(x, weight, bias):
    return _standardised(x, 2) * weight[:, None] + bias[:, None]


def weight_norm(v, g, dim):
    return v * g / v.square().sum_to_size(g.shape).sqrt()


def attention(query, key, value, mask, is_causal):
    scores = query @ key.mT / math.sqrt(query.size(-1))
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ value


def _math_attention(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def grid_sample(image, grid, padding_mode, align_corners):
    """Bilinear, in two dims."""
    taps = []
    for coordinate, size in zip(grid.unbind(-1), image.shape[:1:-1], strict=True):
        position = (coordinate + 1) * (size - align_corners) / 2 - (0 if align_corners else 0.5)
        if padding_mode == "border":
            is_inside = (position > 0) & (position < size - 1)
            position = position.where(is_inside, position.detach().clamp(0, size - 1))
        low = position.detach().floor()
        sides = (low, 1 - (position - low)), (low + 1, position - low)
        taps.append([(at.clamp(0, size - 1).long(), at, weight) for at, weight in sides])
    total, each = 0, torch.arange(len(image))[:, None, None]
    for column, x, across in taps[0]:
        for row, y, down in taps[1]:
            pixels = image[each, :, row, column].where(((x == column) & (y == row))[..., None], 0)
            total = total + pixels * (across * down)[..., None]
    return total.movedim(-1, 1)


def cumprod(x, dim):
    products = []
    for factor in x.unbind(dim):
        products.append(products[-1] * factor if products else factor)
    return torch.stack(products, dim)


def scatter_reduce(x, dim, index, source, reduce, include_self):
    if reduce != "prod":
        return x.scatter_reduce(dim, index, source, reduce, include_self=include_self)
    x = x if include_self else x.scatter(dim, index, 1)
    for places, factors in zip(index.split(1, dim), source.split(1, dim), strict=True):
        x = x * torch.ones_like(x).scatter(dim, places, factors)
    return x


def index_reduce(x, dim, index, source, reduce, include_self):
    places = index.view(-1, *[1] * (x.dim() - dim - 1)).expand_as(source)
    return scatter_reduce(x, dim, places, source, reduce, include_self)


def det(a):
    if a.size(-1) == 1:
        return a[..., 0, 0]
    minors = (torch.cat([a[..., 1:, :i], a[..., 1:, i + 1 :]], -1) for i in range(a.size(-1)))
    return sum((-1) ** i * a[..., 0, i] * det(minor) for i, minor in enumerate(minors))


FORMULAS = types.SimpleNamespace(
    attention=attention,
    batch_norm=batch_norm,
    cdist=cdist,
    cumprod=cumprod,
    det=det,
    grid_sample=grid_sample,
    group_norm=group_norm,
    index_reduce=index_reduce,
    instance_norm=instance_norm,
    layer_norm=layer_norm,
    log_abs_det=lambda a: det(a).abs().log(),
    pdist=pdist,
    scatter_reduce=scatter_reduce,
    solve=lambda a, b: torch.linalg.inv(a) @ b,
    weight_norm=weight_norm,
)
FUSED = types.SimpleNamespace(
    attention=F.scaled_dot_product_attention,
    batch_norm=F.batch_norm,
    cdist=torch.cdist,
    cumprod=torch.cumprod,
    det=torch.linalg.det,
    grid_sample=F.grid_sample,
    group_norm=F.group_norm,
    index_reduce=torch.index_reduce,
    instance_norm=F.instance_norm,
    layer_norm=F.layer_norm,
    log_abs_det=lambda a: torch.linalg.slogdet(a).logabsdet,
    pdist=torch.pdist,
    scatter_reduce=torch.scatter_reduce,
    solve=torch.linalg.solve,
    weight_norm=torch._weight_norm,
)
# Eager's own ops where those have all derivatives, for programs in which another fused op has not.
PARTLY_FUSED = types.SimpleNamespace(
    **vars(FORMULAS)
    | {"attention": _math_attention, "cumprod": torch.cumprod, "group_norm": F.group_norm}
)
