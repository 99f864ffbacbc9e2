"""Privacy rests on the norm: a clipped sample adds no more than the bound, however it cancels."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.factored.helpers import by_factors, by_loop, is_factored

BOUND = 1e-3  # As docs/factored.md states, besides the rounding of the result's dtype.
GAPS = torch.tensor([1, 1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 0]).view(-1, 1, 1)


def gradients(cotangents, x):
    """Of a linear layer. Each sample's is ``cotangents.T @ x``."""
    weights = {"w": x.new_zeros(cotangents.size(2), x.size(2))}
    g = by_factors(lambda w, c, x: (F.linear(x, w["w"]) * c).sum(), weights, cotangents, x)["w"]
    assert is_factored(g)
    return g


def cancelling(dtype, size=1.0):
    """Pairs of positions with opposite cotangents, and inputs that differ by each of ``GAPS``."""
    c, x = torch.randn(len(GAPS), 4, 64), torch.randn(len(GAPS), 4, 96)
    near = x + GAPS * torch.randn_like(x)
    return torch.cat([c, -c], 1).to(dtype), (torch.cat([x, near], 1) * size).to(dtype)


NORMS = {
    "norm": lambda g: g.flatten(1).norm(dim=1),
    "squares": lambda g: (g * g).sum((1, 2)).sqrt(),
    "rows": lambda g: g.norm(dim=2).norm(dim=1),
    "gram": lambda g: (g.flatten(1) @ g.flatten(1).T).diagonal().sqrt(),
    "copies": lambda g: torch.einsum("bij,bij->b", g.clone(), g.mT.contiguous().mT).sqrt(),
}


def check_clipping(g, norms):
    """Each sample by itself, scaled to norm 1, as a sum and as a dense tensor would have it."""
    scales = torch.where(norms > 0, 1 / norms, torch.finfo(g.dtype).max ** 0.5)
    most = 1 + BOUND + 3 * torch.finfo(g.dtype).eps
    for only in torch.diag(scales):
        assert torch.tensordot(only, g, 1).double().norm() <= most
        assert (g * only.view(-1, 1, 1)).sum(0).double().norm() <= most
    dense = torch.from_numpy(g.double().numpy())
    assert (dense.flatten(1).norm(dim=1) * scales <= most).all()


@pytest.mark.parametrize("spelling", NORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_positions_that_cancel(dtype, spelling):
    c, x = cancelling(dtype)
    g = gradients(c, x)
    norms = NORMS[spelling](g)
    exact = (c.double().mT @ x.double()).flatten(1).norm(dim=1)
    assert_close(norms.double(), exact, rtol=BOUND + 2 * torch.finfo(dtype).eps, atol=1e-12)
    check_clipping(g, norms)


@pytest.mark.parametrize(
    ("positions", "rows", "columns"), [(2, 16, 50_000), (8, 64, 3072), (128, 320, 320)]
)
def test_like_numbers_whose_rounding_errors_add_up(positions, rows, columns):
    gaps = torch.tensor([0.5, 0.2, 0.14, 0.07, 0.02, 0.008, 0.004]).view(-1, 1, 1)
    c, x = (torch.full((len(gaps), positions // 2, n), 0.7) for n in (rows, columns))
    c, x = torch.cat([c, -c], 1), torch.cat([x, x * (1 + gaps)], 1)
    g = gradients(c, x)
    norms = NORMS["norm"](g)
    exact = (c.double().mT @ x.double()).flatten(1).norm(dim=1)
    assert_close(norms.double(), exact, rtol=BOUND, atol=0)
    check_clipping(g, norms)


def test_autocast_does_not_reach_the_gram_matrices():
    c, x = cancelling(torch.float32)
    wanted, g = NORMS["norm"](gradients(c, x)), gradients(c, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(NORMS["norm"](g), wanted)


@pytest.mark.parametrize("size", [1e-22, 1e20])
def test_squares_beyond_the_range_of_float32(size):
    c, x = cancelling(torch.float32, size)
    c = c / size
    g = gradients(c, x)
    exact = (c.double().mT @ x.double()).flatten(1).norm(dim=1)
    assert_close(NORMS["norm"](g).double(), exact, rtol=BOUND, atol=1e-12)


@pytest.mark.parametrize("spelling", NORMS)
def test_patches_that_cancel(spelling):
    """On an image of nearly one colour, cotangents that sum to zero leave nearly nothing."""
    c = torch.randn(len(GAPS), 32, 4, 2)
    c = torch.cat([c, -c], 3)
    x = torch.randn(len(GAPS), 16, 1, 1) + GAPS[..., None] * torch.randn(len(GAPS), 16, 6, 6)

    def loss(weights, c, x):
        return (F.conv2d(x, weights["w"]) * c).sum()

    w = torch.zeros(32, 16, 3, 3)
    g = by_factors(loss, {"w": w}, c, x)["w"].flatten(2)
    exact = by_loop(loss, {"w": w.double()}, c.double(), x.double())["w"].flatten(1).norm(dim=1)
    norms = NORMS[spelling](g)
    assert is_factored(g)
    assert_close(norms.double(), exact, rtol=BOUND, atol=1e-12)
    check_clipping(g, norms)


@pytest.fixture
def coarse_products():
    before = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    yield
    torch.backends.mkldnn.matmul.fp32_precision = before


def test_coarse_products_bear_less_cancelling(coarse_products):
    c, x = cancelling(torch.float32)
    g = gradients(c, x)
    exact = c.double().mT @ x.double()
    assert_close(NORMS["norm"](g).double(), exact.flatten(1).norm(dim=1), rtol=BOUND, atol=1e-12)
    for i in range(2, len(GAPS)):
        only = F.one_hot(torch.tensor(i), len(GAPS)).view(-1, 1, 1)
        assert ((g * only).sum(0) - exact[i]).norm() <= BOUND * exact[i].norm() + 1e-12


def test_half_precision_accumulates_in_float32():
    c, x = torch.full((2, 8, 64), 4.0).half(), torch.full((2, 8, 4096), 0.5).half()
    assert NORMS["norm"](gradients(c, x)).tolist() == [16 * 512] * 2


def test_two_gradients_that_cancel():
    c, x = torch.randn(len(GAPS), 2, 64), torch.randn(len(GAPS), 2, 96)
    g = gradients(c, x) * 3 - gradients(c * 3, x + GAPS * torch.randn_like(x))
    assert is_factored(g)
    check_clipping(g, NORMS["norm"](g))


def test_a_lookup_that_cancels_the_output_layer():
    def loss(weights, word, x, near):
        return F.linear(x, weights["w"])[3] - (F.embedding(word, weights["w"]) * near).sum()

    x = torch.randn(len(GAPS), 96)
    near = x + GAPS[:, 0] * torch.randn_like(x)
    words = torch.full((len(GAPS), 1), 3)
    g = by_factors(loss, {"w": torch.zeros(64, 96)}, words, x, near)["w"]
    norms = NORMS["norm"](g)
    assert is_factored(g)
    assert_close(norms, (x - near).norm(dim=1), rtol=BOUND, atol=0)
    check_clipping(g, norms)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_bad_sample_spoils_only_itself(fault):
    c, x = cancelling(torch.float32)
    sound = gradients(c, x)
    x[2, 0, 0] = fault
    g = gradients(c, x)
    norms = NORMS["norm"](g)
    is_good = norms.isfinite()
    assert (~is_good).nonzero().tolist() == [[2]]
    assert torch.equal(norms[is_good], NORMS["norm"](sound)[is_good])
    assert_close(torch.where(is_good.view(-1, 1, 1), g, 0).sum(0), sound[is_good].sum(0))
