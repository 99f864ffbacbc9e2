"""Calls that PyTorch alone loops over, rejects or gets wrong. Each builds (fn, args, in_dims)."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vjp, vmap
from torch.testing import assert_close

import batchrules
from tests.helpers import coords, rand
from tests.models.helpers import weights

CASES = []


def case(build):
    CASES.append(build)
    return build


def sample(image, grid):
    return F.grid_sample(image, grid, align_corners=False)


def per_sample_grad(module, xs, pick=lambda out: out):
    def loss(params, x):
        return pick(functional_call(module, params, (x,))).sin().sum()

    return grad(loss), (weights(module), xs), (None, 0)


def attention_inputs():
    return tuple(torch.randn(3, 2, 2, 5, 4) for _ in range(3))


@case
def affine_grid():
    """PyTorch falls back on affine_grid_generator."""
    return lambda t: F.affine_grid(t, (2, 1, 4, 5), align_corners=False), (rand(3, 2, 2, 3),), (0,)


@case
def grid_sample_mixed_in_dims():
    """PyTorch silently returns the wrong shape when image and grid have different batch dims."""
    return sample, (rand(3, 2, 4, 5, 6), coords(2, 3, 4, 7, 2)), (0, 1)


@case
def grid_sample_double_backward():
    """PyTorch falls back on addcmul_ inside the second derivative of grid_sample."""
    first = grad(lambda g, x: sample(x, g).square().sum())
    return (
        grad(lambda g, x: first(g, x).square().sum()),
        (coords(3, 1, 2, 4, 2), rand(1, 2, 5, 6)),
        (0, None),
    )


@case
def cdist_batched_cotangent():
    """With only the cotangent batched, PyTorch silently gives all the first slice's gradient."""
    a, b = rand(4, 2), rand(5, 2)
    return lambda v: vjp(lambda x: torch.cdist(x, b), a)[1](v)[0], (rand(3, 4, 5),), (0,)


@case
def pdist_grad():
    """PyTorch falls back on _pdist_forward and _pdist_backward."""
    return grad(lambda x: F.pdist(x).sin().sum()), (rand(3, 5, 2),), (0,)


@case
def cumsum_inplace():
    """PyTorch falls back on cumsum_."""
    return lambda x: x.clone().cumsum_(0), (rand(3, 4),), (0,)


@case
def gru_forward():
    """PyTorch raises: gru.input has no rule and cannot use the fallback."""
    gru = nn.GRU(2, 4).double()
    return lambda x, h: gru(x, h), (rand(3, 5, 2), rand(3, 1, 4)), (0, 0)


@case
def gru_per_sample_grad():
    """PyTorch raises on an in-place update of the unbatched initial state."""
    return per_sample_grad(nn.GRU(2, 4).double(), rand(3, 5, 1, 2), lambda out: out[0])


@case
def lstm_forward():
    """PyTorch raises: lstm.input has no rule and cannot use the fallback."""
    lstm = nn.LSTM(2, 4).double()
    return lambda x: lstm(x)[0], (rand(3, 5, 1, 2),), (0,)


@case
def lstm_per_sample_grad():
    """PyTorch falls back on mkldnn_rnn_layer in float32."""
    return per_sample_grad(nn.LSTM(2, 4), torch.randn(3, 5, 1, 2), lambda out: out[0])


@case
def lstm_batched_cotangent():
    """PyTorch falls back on mkldnn_rnn_layer_backward when replaying an ordinary float32 graph."""
    x = torch.randn(5, 1, 2, requires_grad=True)
    out = nn.LSTM(2, 4)(x)[0]
    return (
        lambda v: torch.autograd.grad(out, x, v, retain_graph=True)[0],
        (torch.randn(3, 5, 1, 4),),
        (0,),
    )


@case
def attention_grad():
    """PyTorch falls back on the CPU flash attention kernel and its backward."""

    def loss(q, k, v):
        return F.scaled_dot_product_attention(q, k, v).sin().sum()

    return grad(loss, argnums=(0, 1, 2)), attention_inputs(), (0, 0, 0)


@case
def transformer_encoder_padding_mask():
    """PyTorch raises on _nested_tensor_from_mask_left_aligned."""
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).double().eval()
    padding = torch.arange(5) >= torch.tensor([2, 3, 4]).view(3, 1, 1)

    def loss(x, mask):
        return encoder(x, src_key_padding_mask=mask)[:, 0].sin().sum()

    return grad(loss), (rand(3, 1, 5, 4), padding), (0, 0)


@case
def embedding_bag_per_sample_grad():
    """PyTorch falls back on _embedding_bag and its backward."""
    return per_sample_grad(nn.EmbeddingBag(6, 2).double(), torch.randint(6, (3, 2, 4)))


@case
def histc():
    """PyTorch falls back on histc."""
    return lambda x: torch.histc(x, 4, -2, 2), (rand(3, 9),), (0,)


@case
def bincount_fixed_length():
    """PyTorch falls back on bincount."""
    return lambda x: torch.bincount(x, minlength=5), (torch.randint(5, (3, 8)),), (0,)


@case
def repeat_interleave_batched_repeats():
    """torch 2.13 falls back on repeat_interleave.Tensor although output_size fixes the shape."""
    repeats = torch.tensor([[1, 0, 4], [2, 2, 1], [0, 5, 0]])
    return lambda x, r: x.repeat_interleave(r, output_size=5), (rand(3), repeats), (None, 0)


@case
def linalg_lu():
    """PyTorch falls back on linalg_lu."""
    return lambda a: tuple(torch.linalg.lu(a)), (rand(3, 4, 4),), (0,)


@case
def linear_autocast_dtype():
    """PyTorch silently returns float32 where the loop returns bfloat16."""
    # Small integers are exact in bfloat16, so only the dtype can differ.
    w, b, x = (torch.randint(-3, 4, shape).float() for shape in [(4, 2), (4,), (3, 5, 2)])

    def fn(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return F.linear(x, w, b)

    return fn, (x,), (0,)


@case
def window_at_batched_start_narrow():
    """PyTorch raises: narrow.Tensor has no rule."""
    return lambda x, i: x.narrow(0, i, 2), (rand(3, 5), torch.tensor([3, 0, 2])), (0, 0)


@case
def one_hot_grad():
    """PyTorch raises on a hidden item() call when one_hot runs under grad."""
    return (
        grad(lambda x, y: (x.sin() * F.one_hot(y, 4)).sum()),
        (rand(3, 2, 4), torch.randint(4, (3, 2))),
        (0, 0),
    )


@pytest.mark.parametrize("build", CASES, ids=lambda build: build.__name__)
def test_equals_the_loop(build):
    fn, args, in_dims = build()
    batchrules.check(fn, *args, in_dims=in_dims)


@pytest.mark.parametrize(("rows", "shape"), [((5,), (4,)), ((3, 20), (2, 37)), ((), (4,))], ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_layer_norm_backward_under_autocast(rows, shape, bias):
    """PyTorch raises a dtype mismatch with bfloat16 activations and float32 weights."""
    norm, x = nn.LayerNorm(shape, bias=bias), torch.randn(*rows, *shape).bfloat16()
    cotangents = torch.randn(*x.shape, 3).bfloat16()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        _, pull = vjp(lambda p, x: functional_call(norm, p, (x,)), weights(norm), x)
    of_weights, of_x = vmap(pull, -1)(cotangents)

    inputs = x.double().requires_grad_(), *norm.double().parameters()
    out = norm(inputs[0])
    exact = batchrules.loop(lambda v: torch.autograd.grad(out, inputs, v, retain_graph=True), -1)
    exact_of_x, *exact_of_weights = exact(cotangents.double())
    # Each is right to the rounding of its own dtype.
    assert_close(of_x, exact_of_x.bfloat16())
    assert_close(list(of_weights.values()), [gradient.float() for gradient in exact_of_weights])
