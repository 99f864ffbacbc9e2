"""Whatever the factors cannot serve, the tensor does as any other would."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import batchrules
from batchrules.factored import memory
from tests.factored.helpers import (
    both_ways,
    by_factors,
    by_loop,
    is_factored,
    made_dense,
    small_model,
)


@pytest.fixture
def pair():
    ours, dense = (grads["tied"] for grads in both_ways())
    assert is_factored(ours)
    return ours, dense


def saved_and_loaded(g):
    file = io.BytesIO()
    torch.save(g, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assigned_as_data(g):
    parameter = nn.Parameter(torch.zeros(1, dtype=g.dtype))
    parameter.data = g
    return parameter.detach()


READS = {
    "numpy": lambda g: torch.from_numpy(g.numpy()),
    "asarray": lambda g: torch.from_numpy(np.asarray(g)),
    "tolist": lambda g: torch.tensor(g.tolist(), dtype=g.dtype),
    "save": saved_and_loaded,
    "pickle": lambda g: pickle.loads(pickle.dumps(g)),
    "deepcopy": copy.deepcopy,
    "dlpack": torch.from_dlpack,
    "data": assigned_as_data,
    "set_": lambda g: g.new_empty(0).set_(g),
    "out": lambda g: torch.mul(g, 1, out=g.new_empty(0)),
    "bytes": lambda g: g.view(torch.int64).view(g.dtype),
    "sparse": lambda g: g.to_sparse().to_dense(),
    "complex": lambda g: (g * 1j).imag,
    "subclass": lambda g: g.as_subclass(Tensor),
}


@pytest.mark.parametrize("name", READS)
def test_reading_the_entries(pair, name):
    got = READS[name](pair[0][1:])
    assert type(got) is Tensor
    assert_close(got, pair[1][1:])


def test_a_tensor_made_of_single_entries(pair):
    assert_close(*(torch.tensor([g[0, 1, 2], g[3, 2, 1]]) for g in pair))


def test_printing(pair):
    ours, dense = pair
    assert f"{ours[0, 0, 0]:.6f}" == f"{dense[0, 0, 0]:.6f}"
    assert str(ours) == str(dense)


def test_printing_inside_vmap():
    loss, weights, *data = small_model()
    texts = []

    def show(*sample):
        g = grad(loss)(weights, *sample)["tied"]
        texts.append(repr(g))
        return g

    with batchrules.factored():
        assert_close(vmap(show)(*data), by_loop(loss, weights, *data)["tied"])
    assert "tensor([[[" in texts[0]


def assign_data(g):
    g.data = torch.ones_like(g)


WRITES = {
    "scale": lambda g: g.mul_(3),
    "scale a sample": lambda g: g[1].mul_(3),
    "scale a column": lambda g: g[:, :, 1].mul_(3),
    "data": lambda g: g.data.div_(3),
    "assign data": assign_data,
    "clamp": lambda g: g.clamp_(-0.1, 0.1),
    "entry": lambda g: g.__setitem__((1, 2, 3), 5.0),
    "mask": lambda g: g.__setitem__(g > 0, 0.0),
    "numpy": lambda g: g[2].numpy().fill(7),
    "out": lambda g: torch.sin(g[0], out=g[1]),
    "foreach": lambda g: torch._foreach_add_(list(g[1:]), 1.0),
    "copy a sample": lambda g: g[0].copy_(g[1]),
    "apply": lambda g: g.apply_(abs),
    "resize": lambda g: g.resize_(5, 12, 18)[4].zero_(),
    "share": lambda g: g.share_memory_().neg_(),
    "infinite scale": lambda g: g.div_(0),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_every_view_and_no_copy(pair, name):
    def observe(g):
        others = g.flatten(1), g[1], g.mT, g.detach(), g.clone(), g * 2, g.square()
        WRITES[name](g)
        return g.flatten(1).norm(dim=1), g, *others

    assert_close(*map(observe, pair), equal_nan=True)


def test_gradients_of_one_product_are_separate_tensors():
    def loss(weights, x):
        return (x @ (weights["a"] * 2 + weights["b"] * 2)).sin().sum()

    weights = {name: torch.randn(16, 16) for name in "ab"}
    grads = by_factors(loss, weights, torch.randn(4, 16))
    before = grads["b"].sum(0)
    grads["a"].zero_()
    assert_close(grads["b"].sum(0), before)


def test_changing_an_operand_later_changes_nothing():
    loss, weights, ids, x = small_model()
    weights["first"] = torch.randn(18, 18, dtype=x.dtype)

    def whole(weights, ids, x):
        return loss(weights, ids, x @ weights["first"])

    wanted = by_loop(whole, weights, ids, x)
    grads = by_factors(whole, weights, ids, x)
    scale, shift = torch.ones(4, 1, 1, dtype=x.dtype), torch.ones(18, 18, dtype=x.dtype)
    derived = grads["first"] * scale + shift
    for tensor in (ids, x, scale, shift, *weights.values()):
        tensor.numpy().fill(0)
    assert_close(derived, wanted["first"] + 1)
    assert_close(grads, wanted)


@pytest.mark.parametrize("foreach", [False, True])
def test_optimizer(pair, foreach):
    def stepped(g):
        parameter = nn.Parameter(torch.zeros_like(g[0]))
        optimizer = torch.optim.SGD([parameter], momentum=0.9, foreach=foreach)
        for sample in g:
            parameter.grad = sample
            nn.utils.clip_grad_norm_(parameter, 0.5)
            optimizer.step()
        return parameter, g

    assert_close(*map(stepped, pair))


def test_one_sample_is_made_dense_alone_until_that_costs_more(pair, monkeypatch):
    monkeypatch.setattr(memory, "_FIXED_COST", 1)
    ours, dense = pair
    with made_dense() as events:
        for i in (0, 1, 2, 3, 0, 1):
            assert_close(ours[i].max(), dense[i].max())
    assert events == [("aten::max", dense[0].nbytes)] * 4 + [("aten::max", dense.nbytes)]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda g: g.sum(5),
        lambda g: g.sum((0, 0)),
        lambda g: g * torch.ones(5, 1, 1),
        lambda g: g[0].mul_(torch.ones(4, 1, 1)),
        lambda g: g[:1].expand(4, -1, -1).mul_(2),
        lambda g: g[1:].add_(g[:-1]),
        lambda g: g.flatten(1) @ torch.ones(216),
        lambda g: torch.cat([g, g.mT]),
        lambda g: g.index_select(0, torch.tensor([4])),
        lambda g: g[torch.tensor([4])],
        lambda g: g.mT.view(4, -1),
        lambda g: torch.linalg.vector_norm(g, dtype=torch.float32),
    ],
)
def test_the_same_refusals(pair, misuse):
    with pytest.raises((RuntimeError, IndexError)) as refusal:
        misuse(pair[1])
    with pytest.raises(refusal.type):
        misuse(pair[0])
    assert_close(*pair)


def penalty(grads):
    norms = sum(g.flatten(1).square().sum(1) for g in grads.values()).sqrt()
    return sum(torch.tensordot(1 / norms, g, 1).sin().sum() for g in grads.values())


def penalty_gradient_by_loop(loss, weights, *data):
    leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    samples = zip(*data, strict=True)
    rows = [
        torch.autograd.grad(loss(leaves, *s), [*leaves.values()], create_graph=True)
        for s in samples
    ]
    grads = dict(zip(leaves, map(torch.stack, zip(*rows, strict=True)), strict=True))
    return torch.autograd.grad(penalty(grads), [*leaves.values()])


def test_autograd_through_the_result():
    loss, weights, *data = small_model()
    wanted = penalty_gradient_by_loop(loss, weights, *data)
    grads = by_factors(loss, {k: w.requires_grad_() for k, w in weights.items()}, *data)
    value = penalty(grads)
    assert all(is_factored(g) and g.requires_grad for name, g in grads.items() if name != "bias")
    assert_close(torch.autograd.grad(value, [*weights.values()]), wanted)


def test_outer_transforms():
    loss, weights, *data = small_model()
    wanted = penalty_gradient_by_loop(loss, weights, *data)

    def outer(weights):
        return penalty(by_factors(loss, weights, *data))

    assert_close(tuple(grad(outer)(weights).values()), wanted)
    slope = jvp(outer, (weights,), (dict(zip(weights, wanted, strict=True)),))[1]
    assert_close(slope, sum(g.square().sum() for g in wanted))


def test_as_the_input_of_transforms(pair):
    def clipped(g):
        return (g / g.norm()).sin().sum()

    assert_close(*(vmap(clipped)(g) for g in pair))
    assert_close(*(grad(clipped)(g) for g in pair))
    assert_close(*(jvp(clipped, (g,), (g,)) for g in pair))


def test_inference_mode(pair):
    def job(g):
        with torch.inference_mode():
            return torch.einsum("b,b...->...", g.flatten(1).norm(dim=1), g[:, 1:] * 2)

    assert_close(*map(job, pair))
    assert is_factored(pair[0])
    with torch.inference_mode():
        pair[0].max()
    assert_close(*(g.sin_() for g in pair))


def test_as_the_input_of_a_compiled_function(pair):
    compiled = torch.compile(lambda g: g.flatten(1).sin().sum(1), backend="aot_eager")
    assert_close(*map(compiled, pair))
