"""Each kind of layer yields factors, and they stand for the gradients of the loop."""

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap
from torch.testing import assert_close

import batchrules
from tests.factored.helpers import BATCH, by_factors, by_loop, is_factored, made_dense
from tests.helpers import rand


def check(loss, weights, *data, factored):
    wanted = by_loop(loss, weights, *data)
    with made_dense() as events:
        grads = by_factors(loss, weights, *data)
        assert {name for name, g in grads.items() if is_factored(g)} == set(factored.split())
        scale = rand(BATCH)
        for name, g in grads.items():
            assert_close(g.flatten(1).norm(dim=1), wanted[name].flatten(1).norm(dim=1))
            assert_close(*(torch.einsum("b,b...->...", scale, t) for t in (g, wanted[name])))
            assert_close(*(t.flatten(1) @ t.flatten(1).T for t in (g, wanted[name])))
    assert events == []
    assert_close(grads, wanted)


def check_module(module, *data, factored, **options):
    module = module.double()

    def loss(weights, *sample):
        out = functional_call(module, weights, sample, options)
        return (out[0] if isinstance(out, tuple) else out).sin().sum()

    weights = {name: weight.detach() for name, weight in module.named_parameters()}
    check(loss, weights, *data, factored=factored)


LINEAR = {
    "vector": ((24,), lambda w, x: F.linear(x, w)),
    "rows": ((3, 24), lambda w, x: F.linear(x, w, w.new_ones(16))),
    "images": ((2, 2, 24), lambda w, x: F.linear(x, w, w.new_ones(16))),
    "matmul": ((3, 24), lambda w, x: x @ w.T),
    "on the left": ((24, 3), lambda w, x: w @ x),
    "on the left of many": ((2, 24, 2), lambda w, x: w @ x),
    "mv": ((24,), lambda w, x: w @ x),
    "addmv": ((24,), lambda w, x: torch.addmv(x[:16], w, x, alpha=2)),
    "addmm": ((3, 16), lambda w, x: torch.addmm(x[:, :1], x, w, alpha=0.5)),
    "einsum": ((3, 24), lambda w, x: torch.einsum("ti,oi->to", x, w)),
    "heads": ((2, 24), lambda w, x: torch.einsum("ti,hoi->hto", x, w.view(2, 8, 24))),
    "experts": ((2, 1, 8), lambda w, x: torch.bmm(x, w.view(2, 8, 24))),
    "tensordot": ((3, 4, 6), lambda w, x: torch.tensordot(x, w.view(16, 4, 6), ([1, 2], [1, 2]))),
    "scaled": ((3, 24), lambda w, x: F.linear(x, w * 0.3)),
    "reused": ((2, 24), lambda w, x: F.linear(x, w).tanh() @ w),
    "halves": ((2, 24), lambda w, x: F.linear(x, w[:8]) * F.linear(x.cos(), w[8:])),
    "chunks": ((2, 24), lambda w, x: F.linear(x, w.chunk(2)[1])),
    "one of a stack": ((2, 24), lambda w, x: F.linear(x, w.view(2, 8, 24)[1])),
}


@pytest.mark.parametrize("name", LINEAR)
def test_linear(name):
    shape, layer = LINEAR[name]

    def loss(weights, x):
        return layer(weights["w"], x).sin().sum()

    check(loss, {"w": rand(16, 24) / 4}, rand(BATCH, *shape), factored="w")


CONVOLUTIONS = {
    "1-d": (nn.Conv1d(8, 16, 3, padding=1), (8, 4)),
    "2-d": (nn.Conv2d(8, 16, (3, 2), (2, 1), (1, 0), (1, 2)), (1, 8, 4, 4)),
    "3-d": (nn.Conv3d(4, 16, 2), (4, 3, 2, 3)),
    "images": (nn.Conv2d(8, 16, 2), (2, 8, 2, 3)),
    "grouped": (nn.Conv2d(8, 32, 3, groups=2), (2, 8, 3, 4)),
    "many pixels": (nn.Conv2d(16, 32, 3, padding=1, groups=2), (2, 16, 3, 3)),
    "taps that see only padding": (nn.Conv2d(16, 16, (3, 5), (2, 1), 2, (2, 1)), (1, 16, 2, 2)),
    "one pixel": (nn.Conv2d(8, 16, 3, padding=1), (8, 1, 1)),
    "same": (nn.Conv1d(8, 16, 4, padding="same"), (8, 3)),
    "circular": (nn.Conv1d(8, 16, 3, padding=1, padding_mode="circular"), (8, 3)),
    "transposed": (nn.ConvTranspose2d(16, 8, 3, 2, 1, 1), (16, 2, 2)),
    "transposed, grouped": (nn.ConvTranspose1d(32, 8, 3, 1, 1, 1, 2, dilation=2), (2, 32, 2)),
    "transposed 3-d": (nn.ConvTranspose3d(16, 4, 2, 3, output_padding=2), (16, 1, 2, 2)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name):
    layer, shape = CONVOLUTIONS[name]
    model = nn.Sequential(nn.PReLU(), layer)  # So that the input's gradient is checked too.
    check_module(model, rand(BATCH, *shape), factored="1.weight")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"scale_grad_by_freq": True}])
def test_embedding(options, dtype):
    ids = torch.randint(4, (BATCH, 2, 3), dtype=dtype)
    check_module(nn.Embedding(40, 5, **options), ids, factored="weight")


@pytest.mark.parametrize(
    "look_up",
    [lambda w, ids: w[ids], lambda w, ids: w[ids - 4], lambda w, ids: w.index_select(0, ids[0])],
)
def test_embedding_by_indexing(look_up):
    def loss(weights, ids):
        return look_up(weights["w"], ids).sin().sum()

    check(loss, {"w": rand(40, 5)}, torch.randint(8, (BATCH, 2, 3)), factored="w")


@pytest.mark.parametrize("index", [40, -41])
def test_an_index_beyond_the_table_is_refused(index):
    ids = torch.tensor([[0], [index]])
    with pytest.raises(IndexError):
        by_factors(lambda weights, ids: weights["w"][ids].sum(), {"w": rand(40, 5)}, ids)


def test_bilinear():
    check_module(nn.Bilinear(5, 4, 12), rand(BATCH, 2, 5), rand(BATCH, 2, 4), factored="weight")


def test_embedding_of_shared_indices():
    def loss(weights, x):
        return (F.embedding(torch.arange(3), weights["w"]) * x).sin().sum()

    check(loss, {"w": rand(20, 5)}, rand(BATCH, 3, 5), factored="w")


@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"include_last_offset": True}])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode, options):
    ids, offsets = torch.randint(5, (BATCH, 6)), torch.tensor([0, 2, 2, 6]).expand(BATCH, 4)
    scales = [rand(BATCH, 6)] if mode == "sum" else []
    bag = nn.EmbeddingBag(40, 5, mode=mode, **options)
    check_module(bag, ids, offsets, *scales, factored="weight")


def test_embedding_bag_scaled_by_frequency():
    bag = nn.EmbeddingBag(40, 5, scale_grad_by_freq=True)
    check_module(bag, torch.randint(5, (BATCH, 2, 3)), factored="weight")


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_network(kind):
    names = [f"weight_{part}_l0{way}" for part in ("ih", "hh") for way in ("", "_reverse")]
    check_module(kind(12, 16, bidirectional=True), rand(BATCH, 3, 12), factored=" ".join(names))


def test_cell_in_a_loop():
    cell = nn.GRUCell(12, 16).double()

    def loss(weights, sequence):
        state = sequence.new_ones(16)
        for x in sequence:
            state = functional_call(cell, weights, (x, state))
        return state.sum()

    weights = {name: weight.detach() for name, weight in cell.named_parameters()}
    check(loss, weights, rand(BATCH, 3, 12), factored="weight_ih weight_hh")


def test_transformer_layer():
    layer = nn.TransformerDecoderLayer(16, 2, 32, dropout=0)
    names = [name for name, weight in layer.named_parameters() if weight.dim() == 2]
    check_module(layer, rand(BATCH, 3, 16), rand(BATCH, 2, 16), factored=" ".join(names))


@pytest.mark.parametrize(("positions", "factored"), [(1, "a b"), (5, "")])
def test_low_rank_adapter_is_factored_only_where_that_is_smaller(positions, factored):
    frozen = rand(32, 32)

    def loss(weights, x):
        return (x @ frozen + x @ weights["a"] @ weights["b"]).sin().sum()

    weights = {"a": rand(32, 4), "b": rand(4, 32)}
    check(loss, weights, rand(BATCH, positions, 32), factored=factored)


def test_low_rank_adapter_merged_into_its_weight():
    frozen = rand(32, 32)

    def loss(weights, x):
        return (x @ (frozen + weights["a"] @ weights["b"])).sin().sum()

    model = loss, {"a": rand(32, 4), "b": rand(4, 32)}, rand(BATCH, 2, 32)
    assert_close(by_factors(*model), by_loop(*model))


def test_weight_decay_in_the_loss_comes_out_dense():
    def loss(weights, x):
        return (x @ weights["w"]).sin().sum() + weights["w"].square().sum()

    model = loss, {"w": rand(16, 24)}, rand(BATCH, 2, 16)
    assert_close(by_factors(*model), by_loop(*model))


def test_convolution_used_at_two_sizes():
    def loss(weights, x):
        hidden = F.conv2d(x, weights["w"], padding=1).tanh()
        return F.conv2d(hidden[..., 1:], weights["w"], padding=(2, 1), dilation=(2, 1)).sin().sum()

    check(loss, {"w": rand(16, 16, 3, 3) / 8}, rand(BATCH, 16, 3, 3), factored="w")


@pytest.mark.parametrize("requires_grad", [False, True])
def test_weights_cut_from_one_flat_vector(requires_grad):
    def loss(weights, x):
        flat = weights["flat"]
        hidden = F.linear(x, flat[:384].view(16, 24), flat[384:400]).tanh()
        return (hidden @ flat[400:].view(16, 12)).sin().sum()

    x = rand(BATCH, 2, 24).requires_grad_(requires_grad)
    check(loss, {"flat": rand(592)}, x, factored="flat")


def test_first_rows_of_a_table():
    def loss(weights, x):
        return (x + weights["w"][: len(x)]).sin().sum()

    check(loss, {"w": rand(40, 5)}, rand(BATCH, 3, 5), factored="w")


def test_ensemble():
    def loss(w, x):
        return (x @ w).sin().sum()

    weights, x = rand(BATCH, 16, 24), rand(2, 16)
    with batchrules.factored():
        grads = vmap(grad(loss), (0, None))(weights, x)
    assert is_factored(grads)
    assert_close(grads, x.T @ (x @ weights).cos())


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_tangent_kernel_from_nested_levels(chunk_size):
    model = nn.Sequential(nn.Conv1d(4, 16, 3), nn.Flatten(0), nn.Tanh(), nn.Linear(32, 5)).double()
    weights, x = {k: w.detach() for k, w in model.named_parameters()}, rand(BATCH, 4, 4)

    def scores(weights, x):
        return functional_call(model, weights, x)

    rows = [by_loop(lambda w, x, i=i: scores(w, x)[i], weights, x) for i in range(5)]
    with batchrules.factored(), made_dense() as events:
        jacobians = vmap(jacrev(scores, chunk_size=chunk_size), (None, 0))(weights, x)
        for name in ("0.weight", "3.weight"):
            assert is_factored(jacobians[name])
            pair = jacobians[name].flatten(2), torch.stack([r[name] for r in rows], 1).flatten(2)
            for formula in ("naf,mbf->nmab", "naf,maf->nm", "naf,maf->nma", "naf,nbf->nab"):
                assert_close(*(torch.einsum(formula, j, j) for j in pair))
    assert events == []


def test_rows_of_a_jacobian_from_plain_autograd():
    layer, x = nn.Linear(24, 16).double(), rand(2, 24)
    out, cotangents = layer(x), rand(BATCH, 2, 16)
    with batchrules.factored():
        (rows,) = vmap(lambda v: torch.autograd.grad(out, layer.weight, v))(cotangents)
    assert is_factored(rows)
    assert_close(rows, cotangents.mT @ x)


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.data())
def test_convolution_with_any_window(data):
    def per_axis(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * axes))

    axes, groups, images = (data.draw(st.integers(1, 2)) for _ in range(3))
    size, kernel, stride, dilation, padding = (per_axis(n, 3) for n in (1, 1, 1, 1, 0))
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    layer = getattr(F, f"conv{data.draw(st.sampled_from(['', '_transpose']))}{axes}d")

    def loss(weights, x):
        return layer(x * weights["gain"], weights["w"], **options).sin().sum()

    weights = {"w": rand(32, 32, *kernel) / 16, "gain": rand(1)}
    x = rand(BATCH, images, 32 if "transpose" in layer.__name__ else 32 * groups, *size)
    try:
        wanted = by_loop(loss, weights, x)
    except RuntimeError:  # The kernel does not fit.
        hypothesis.reject()
    grads = by_factors(loss, weights, x)
    for job in (lambda g: g.flatten(1).norm(dim=1), lambda g: g.sum(0), lambda g: g):
        assert_close(job(grads["w"]), job(wanted["w"]))
    assert_close(grads["gain"], wanted["gain"])
