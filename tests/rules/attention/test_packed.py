"""``varlen_attn`` on a stand-in, against ordinary attention with a mask."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.nn.attention.varlen import varlen_attn
from torch.testing import assert_close

import batchrules
from batchrules.rules.attention import packed
from tests.helpers import plain_grad, rand, served
from tools.harm import with_fallback
from tools.packed_attention_stand_ins import packed_attention

BOUNDS = torch.tensor([[0, 2, 5], [0, 4, 5], [0, 1, 5]], dtype=torch.int32)


@pytest.fixture(autouse=True)
def kernels():
    with packed_attention():
        yield


def attend(q, k, v, bounds):
    return varlen_attn(q, k, v, bounds, bounds, 5, 5)


def by_mask(q, k, v, bounds):
    sequence = torch.bucketize(torch.arange(len(q)), bounds, right=True)
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, sequence[:, None] == sequence).transpose(
        0, 1
    )


@pytest.mark.parametrize(
    "in_dims", [(0, 0, 0, 0), (0, 0, 0, None), (0, None, None, 0), (None, None, None, 0)], ids=str
)
def test_values_and_gradients(in_dims):
    leaves = [rand(3, 5, 2, 8).requires_grad_() for _ in range(3)]
    args = [x if dim == 0 else x[0] for x, dim in zip([*leaves, BOUNDS], in_dims, strict=True)]
    got, expected = vmap(attend, in_dims)(*args), batchrules.loop(by_mask, in_dims)(*args)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), leaves, None, True) for y in (got, expected)))


def test_per_sample_gradients():
    args = *(rand(3, 5, 2, 8) for _ in range(3)), BOUNDS
    expected = batchrules.loop(plain_grad(lambda *a: by_mask(*a).sin().sum(), (0, 1, 2)))(*args)
    assert_close(vmap(grad(lambda *a: attend(*a).sin().sum(), (0, 1, 2)))(*args), expected)


def test_a_second_derivative_is_refused():
    slopes = grad(lambda x: attend(x, x, x, BOUNDS[0]).sum())
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad(lambda x: slopes(x).sum())(rand(5, 2, 8))


def test_batched_cotangents():
    leaves, cotangents = [rand(5, 2, 8).requires_grad_() for _ in range(3)], rand(3, 5, 2, 8)

    def pull_back(function):
        result = function(*leaves, BOUNDS[0])
        return lambda cotangent: torch.autograd.grad(result, leaves, cotangent, True)

    assert_close(
        vmap(pull_back(attend))(cotangents), batchrules.loop(pull_back(by_mask))(cotangents)
    )


@pytest.mark.parametrize("case", ["spare tokens", "past the grid"])
def test_what_cannot_be_joined_is_left_to_pytorch(case, monkeypatch):
    bounds = BOUNDS.clamp(max=4) if case == "spare tokens" else BOUNDS
    if case == "past the grid":
        monkeypatch.setattr(packed, "LONGEST_AXIS", 5)
    x = rand(3, 5, 2, 8)
    with with_fallback(), served(torch.ops.torch_attn._varlen_attn.default) as seen:
        got = vmap(attend)(x, x, x, bounds)
    assert not seen
    assert_close(got[:, :4], batchrules.loop(by_mask)(x, x, x, bounds)[:, :4])
