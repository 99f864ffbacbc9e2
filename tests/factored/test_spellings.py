"""The usual ways to write a job give the right value, and write out no gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.testing import assert_close

import batchrules
from tests.factored.helpers import (
    BATCH,
    both_ways,
    by_factors,
    by_loop,
    is_factored,
    made_dense,
    small_model,
)

C = torch.linspace(0.5, 2, BATCH, dtype=torch.float64)
ORDER = torch.tensor([2, 0, 3, 1])


def fixed(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).sin().view(shape)


def column(g):
    return C.view(-1, *[1] * (g.dim() - 1))


def matrices(g):
    return g.flatten(2) if g.dim() > 2 else g[:, None]


def scaled_one_by_one(g):
    for i in range(len(g)):
        g[i] *= C[i]
    return g.sum(0)


def scaled_where(g):
    g[C > 1] /= 3
    g[C < 1] = 0
    return g.sum(0)


OF_THE_STACK = {
    "norm": lambda g: g.flatten(1).norm(2, dim=-1),
    "vector_norm": lambda g: torch.linalg.vector_norm(g, dim=tuple(range(1, g.dim()))),
    "matrix_norm": lambda g: torch.linalg.matrix_norm(matrices(g)),
    "fro": lambda g: torch.norm(matrices(g), "fro", (1, 2)),
    "norm of all": lambda g: g.norm(),
    "norm of each": lambda g: torch.stack([each.norm() for each in g]),
    "norm of norms": lambda g: matrices(g).norm(dim=2).norm(dim=1),
    "column norms": lambda g: matrices(g).norm(dim=1),
    "square": lambda g: g.square().flatten(1).sum(1),
    "self product": lambda g: matrices(g * g).sum(-1).sum(-1),
    "abs": lambda g: (g.abs() ** 2).reshape(len(g), -1).mean(1),
    "einsum norm": lambda g: torch.einsum("b...,b...->b", g, g),
    "vecdot": lambda g: torch.linalg.vecdot(g.flatten(1), g.flatten(1)),
    "foreach_norm": lambda g: torch.stack(torch._foreach_norm(g.unbind())),
    "sum": lambda g: g.sum(0),
    "mean": lambda g: (g / column(g)).mean(0, keepdim=True),
    "python sum": lambda g: sum(c * each for c, each in zip(C, g, strict=True)).norm(),
    "tensordot": lambda g: torch.tensordot(C, g, 1),
    "vector matrix": lambda g: C @ g.flatten(1),
    "matrix vector": lambda g: g.movedim(0, -1) @ C,
    "many sums": lambda g: fixed(3, BATCH) @ g.flatten(1),
    "in place": lambda g: g.mul_(column(g)).div_(2).sum(0),
    "in place on a view": lambda g: (g.flatten(1).mul_(C[:, None]), g.sum(0))[1],
    "foreach_mul_": lambda g: (torch._foreach_mul_([g], [column(g)]), g.sum(0))[1],
    "one by one": scaled_one_by_one,
    "masked": scaled_where,
    "where": lambda g: torch.where(column(g) > 1, g / column(g), g).sum(0),
    "normalize": lambda g: F.normalize(g.flatten(1)).sum(0),
    "renorm": lambda g: g.renorm(2, 0, 0.5).sum(0),
    "nan_to_num": lambda g: g.nan_to_num().sum(0),
    "microbatches": lambda g: g.unflatten(0, (2, 2)).mean(1).flatten(1).norm(dim=1),
    "direction": lambda g: g.flatten(1) @ fixed(g[0].numel()),
    "direction by entries": lambda g: (g * fixed(*g.shape[1:])).flatten(1).sum(1),
    "sketch": lambda g: F.linear(g.flatten(1), fixed(70, g[0].numel())),
    "gram": lambda g: g.flatten(1) @ g.flatten(1).T,
    "cross": lambda g: g[:1].flatten(1) @ g[1:].flatten(1).T,
    "accumulated": lambda g: fixed(BATCH, BATCH).addmm_(g.flatten(1), g.flatten(1).T),
    "cosines": lambda g: F.cosine_similarity(g.flatten(1)[:, None], g.flatten(1)[None], dim=2),
    "cosine to the mean": lambda g: F.cosine_similarity(g.flatten(1), g.mean(0).flatten()),
    "distances": lambda g: torch.cdist(g[:2].flatten(1), g[2:].flatten(1)),
    "distances by products": lambda g: torch.cdist(
        g[:2].flatten(1), g[2:].flatten(1), compute_mode="use_mm_for_euclid_dist"
    ),
    "pdist": lambda g: F.pdist(g.flatten(1)),
    "dist": lambda g: torch.dist(g[:2], g[2:]),
    "mse_loss": lambda g: F.mse_loss(g[:2], g[2:]),
    "by user": lambda g: fixed(*g[:3].shape).index_add(0, ORDER % 2 * 2, g, alpha=2),
    "isfinite": lambda g: (g.isfinite(), g.isnan(), g.isinf()),
    "centred": lambda g: (g - g.mean(0)).flatten(1).norm(dim=1),
    "difference": lambda g: (g[:2] - 2 * g[2:]).flatten(1).norm(dim=1),
    "mean of squares": lambda g: (g**2).mean(0),
    "einsum squares": lambda g: torch.einsum("b...,b...->...", g, g),
    "covariance": lambda g: torch.cov(g.flatten(1)),
    "variance": lambda g: g.var(0),
    "std_mean": lambda g: torch.std_mean(g, 0, correction=0),
    "regrouped": lambda g: (
        torch.cat([g[1:], g[:1]]).index_select(0, ORDER).flatten(1) @ g[0].flatten()
    ),
    "stacked": lambda g: torch.stack([g, -g * 2], 1).flatten(1).norm(dim=1),
    "indexed": lambda g: g[ORDER][C > 1].sum(0),
    "flipped": lambda g: torch.tensordot(C, g.flip(0).roll(1, 0), 1),
}


@pytest.mark.parametrize("name", OF_THE_STACK)
def test_job_on_the_stack(name):
    job = OF_THE_STACK[name]
    for grads in zip(*(each.values() for each in both_ways()), strict=True):
        flats = [torch.cat([g.flatten(1), fixed(BATCH, 6)], 1).view(BATCH, 1, -1) for g in grads]
        for ours, dense in (grads, flats):
            with made_dense() as events:
                got = job(ours)
            assert events == []
            assert_close(got, job(dense))


def clipped_in_place(grads):
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
    torch._foreach_mul_(grads, (1 / norm).clamp(max=1))
    return grads


def clipped_as_one_vector(grads):
    flat = torch.nn.utils.parameters_to_vector([g.contiguous() for g in grads])
    flat = flat / flat.dot(flat).sqrt().clamp(min=1)
    parts = flat.split([g.numel() for g in grads])
    return [part.view_as(g) for part, g in zip(parts, grads, strict=True)]


OF_ONE_SAMPLE = {
    "in place": clipped_in_place,
    "flat": clipped_as_one_vector,
    "by layer": lambda grads: [torch.where(g.norm() > 1, g / g.norm(), g) for g in grads],
    "dot": lambda grads: [g.flatten().dot(fixed(g.numel())) for g in grads],
    "einsum": lambda grads: [torch.einsum("...,...->", g, fixed(*g.shape)) for g in grads],
    "squares": lambda grads: [g.float().double().square() for g in grads],
}


@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize("name", OF_ONE_SAMPLE)
def test_job_inside_vmap(name, chunk_size):
    job, (loss, weights, *data) = OF_ONE_SAMPLE[name], small_model()
    samples = zip(*by_loop(loss, weights, *data).values(), strict=True)
    wanted = [sum(parts) for parts in zip(*(job(list(each)) for each in samples), strict=True)]
    with batchrules.factored(), made_dense() as events:
        mapped = vmap(lambda *x: job([*grad(loss)(weights, *x).values()]), chunk_size=chunk_size)
        got = [result.sum(0) for result in mapped(*data)]
    assert events == []
    assert_close(got, wanted, rtol=1e-6, atol=1e-6)


def test_groups_of_unlike_lengths_join_and_stay_factored():
    """The longest group is dense. This is how a vmap that splits its batch puts it together."""
    loss, weights, *_ = small_model()
    groups = [small_model(batch=n, positions=t)[2:] for n, t in ((2, 1), (1, 2), (1, 20))]
    ours, dense = ([way(loss, weights, *g) for g in groups] for way in (by_factors, by_loop))
    for name in ("linear", "table", "tied"):
        with made_dense() as events:
            pair = [torch.cat([g[name] for g in s]).index_select(0, ORDER) for s in (ours, dense)]
            assert is_factored(pair[0])
            for job in ("norm", "tensordot", "gram", "mean of squares", "direction", "centred"):
                assert_close(*map(OF_THE_STACK[job], pair))
        assert events == []
        assert_close(*pair)


@pytest.mark.parametrize("name", ["linear", "table", "tied", "flipped"])
def test_change_of_basis_stays_factored(name):
    pair = [grads[name] for grads in both_ways(positions=1)]
    _, m, n = pair[0].shape
    ours, dense = (fixed(m, m) @ g @ fixed(n, n) for g in pair)
    assert is_factored(ours)
    assert_close(ours, dense)


def test_variance_in_float32_survives_a_large_mean():
    x = 1000 + torch.randn(BATCH, 32)
    g = by_factors(lambda w, x: (w["w"] @ x).sum(), {"w": torch.zeros(16, 32)}, x)["w"]
    assert_close(g.var(0), x.double().var(0).float().expand(16, 32))
    assert is_factored(g)
