"""The recurrent kernels equal eager's layers and plain autograd, on every build."""

import math

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.utils.rnn import PackedSequence

import batchrules
from batchrules.native.recurrent import CELLS, Layer
from tests.native.helpers import (
    assert_close_to_rounding,
    every_dtype,
    kernels_run,
    on_more_threads,
    relaid,
    seeded,
)

pytestmark = [pytest.mark.usefixtures("every_build"), every_dtype]
every_cell = pytest.mark.parametrize("cell", CELLS)


def network(cell, inputs, units, **options):
    if cell.startswith("rnn"):
        return nn.RNN(inputs, units, nonlinearity=cell[4:], **options)
    return getattr(nn, cell.upper())(inputs, units, **options)


def random_problem(cell, rng, dtype):
    """Per-sample gradients of a packed batch, with weights that are shared or an ensemble's."""
    batch, units = rng.choice([1, 2, 7]), rng.choice([1, 3, 8, 15, 16, 17, 33, 45])
    sizes = sorted((rng.choice([1, 2, 5, 15]) for _ in range(rng.randint(1, 4))), reverse=True)
    model = network(cell, 3, units, bias=rng.random() < 0.7, dtype=dtype)
    weights_dim = rng.choice([None, 0])
    weights = {
        name: relaid(weight.new_empty(*[batch] * (weights_dim == 0), *weight.shape), rng)
        .uniform_(-1, 1)
        .div_(math.sqrt(units))
        for name, weight in model.named_parameters()
    }
    rows = relaid(torch.randn(batch, sum(sizes), 3, dtype=dtype), rng)
    state = [
        relaid(torch.randn(batch, 1, sizes[0], units, dtype=dtype), rng)
        for _ in range(CELLS[cell].state_parts)
    ]

    def loss(weights, rows, state):
        packed = PackedSequence(rows, torch.tensor(sizes))
        output, last = functional_call(model, weights, (packed, state if state[1:] else state[0]))
        return output.data.sin().sum() + sum(part.cos().sum() for part in last)

    return loss, (weights_dim, 0, 0), (weights, rows, state)


def by_autograd(loss):
    def gradients(weights, rows, state):
        leaves = [x.clone().requires_grad_() for x in (*weights.values(), rows, *state)]
        count = len(weights)
        named = dict(zip(weights, leaves, strict=False))
        return torch.autograd.grad(loss(named, leaves[count], leaves[count + 1 :]), leaves)

    return gradients


def batched_gradients(loss, in_dims, args):
    of_weights, of_rows, of_state = vmap(grad(loss, (0, 1, 2)), in_dims)(*args)
    return *of_weights.values(), of_rows, *of_state


@every_cell
def test_odd_sizes_and_strides(cell, dtype):
    ran = set()
    for rng in seeded(12):
        loss, in_dims, args = random_problem(cell, rng, dtype)
        with kernels_run() as names:
            actual = batched_gradients(loss, in_dims, args)
        assert "recurrent" in names
        assert ("recurrent_backward" in names) != ("recurrent_gradients" in names)
        ran.update(names)
        expected = batchrules.loop(by_autograd(loss), in_dims)(*args)
        for pair in zip(actual, expected, strict=True):
            assert_close_to_rounding(*pair)
    assert {"recurrent_backward", "recurrent_gradients"} <= ran


@every_cell
@pytest.mark.parametrize("wanted", ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"])
def test_one_gradient_alone_over_more_rows_than_in_one_sum(cell, wanted, dtype):
    model, xs = network(cell, 35, 5, dtype=dtype), torch.randn(7, 131, 35, dtype=dtype)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def loss(weight, x):
        return functional_call(model, weights | {wanted: weight}, x)[0].square().mean()

    with kernels_run() as names:
        actual = vmap(grad(loss), (None, 0))(weights[wanted], xs)
    assert "recurrent_gradients" in names
    leaf = weights[wanted].clone().requires_grad_()
    expected = torch.stack([torch.autograd.grad(loss(leaf, x), leaf)[0] for x in xs])
    assert_close_to_rounding(actual, expected)


@every_cell
def test_a_penalty_on_the_gradients_differentiates_the_kernel(cell, dtype):
    model, xs = network(cell, 3, 4, dtype=dtype), torch.randn(5, 6, 3, dtype=dtype)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def penalty(weights, x):
        loss = functional_call(model, weights, x)[0].square().mean()
        slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        return sum(slope.square().sum() for slope in slopes)

    def by_autograd(x):
        leaves = {name: weight.clone().requires_grad_() for name, weight in weights.items()}
        return torch.autograd.grad(penalty(leaves, x), list(leaves.values()))

    with kernels_run() as names:
        actual = vmap(grad(penalty), (None, 0))(weights, xs)
    assert "recurrent_gradients" in names
    for pair in zip(actual.values(), batchrules.loop(by_autograd)(xs), strict=True):
        assert_close_to_rounding(*pair)


@every_cell
def test_more_sequences_than_fit_in_one_block_and_more_units_than_in_one_sum(cell, dtype):
    model, xs = network(cell, 2, 130, dtype=dtype), torch.randn(101, 9, 2, dtype=dtype)
    with torch.no_grad(), kernels_run() as names:
        assert_close_to_rounding(vmap(model)(xs)[0], model(xs.transpose(0, 1))[0].transpose(0, 1))
    assert "recurrent" in names


@every_cell
@pytest.mark.parametrize("inputs", [1, 17, 130])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_kernel_makes_the_inputs_share_as_a_product_does(cell, inputs, has_bias, dtype):
    (rng,), gates = seeded(1), CELLS[cell].gates * 19

    def some(*shape):
        return relaid(torch.randn(shape, dtype=dtype) / 4, rng)

    layer = Layer(cell, [3, 3, 2, 1], some(gates, 19), (5, 7))
    rows, w_ih, b_ih = some(5, 7, 9, inputs), some(gates, inputs), some(gates) if has_bias else None
    rest = some(gates), [some(5, 7, 3, 19) for _ in range(CELLS[cell].state_parts)], True
    assert layer.projects(w_ih)
    actual = layer.forward_from_rows(rows, w_ih, b_ih, *rest)
    expected = layer.forward(nn.functional.linear(rows, w_ih, b_ih), *rest)
    for pair in zip(actual, expected, strict=True):
        assert_close_to_rounding(*pair)


@every_cell
def test_bits_do_not_depend_on_the_threads(cell, dtype):
    gates, parts = CELLS[cell].gates * 40, CELLS[cell].state_parts
    layer = Layer(cell, [3] * 9, torch.randn(gates, 40, dtype=dtype) / 9, (23,))
    from_input = torch.randn(23, 27, gates, dtype=dtype)
    initial = [torch.randn(23, 3, 40, dtype=dtype) for _ in range(parts)]
    w_ih, rows = torch.randn(gates, 5, dtype=dtype), torch.randn(23, 27, 5, dtype=dtype)

    def both_passes():
        *states, trace = layer.forward(from_input, None, initial, keeps_trace=True)
        each = layer.gradients([True] * 5, w_ih, rows, states, trace, states)
        return *states, *layer.backward(states, trace, states), *each

    on_more_threads(both_passes)


@pytest.mark.parametrize(("cell", "gate"), [("rnn_tanh", torch.tanh), ("gru", torch.sigmoid)])
def test_gates_are_exact_to_a_few_roundings_at_every_magnitude(cell, gate, dtype):
    limits = torch.finfo(dtype)
    sizes = torch.logspace(-30, math.log10(-math.log(limits.tiny) - 1), 999, dtype=dtype)
    special = torch.tensor([0, 1e4, limits.max, math.inf, math.nan], dtype=dtype)
    x = torch.cat([sizes, special, -sizes, -special])[:, None, None]
    gates = CELLS[cell].gates
    layer = Layer(cell, [1], x.new_zeros(gates, 1), x.shape[:1])
    _, trace = layer.forward(x.expand(-1, 1, gates), None, [x.new_zeros(x.shape)], True)
    expected = gate(x.double()).to(dtype)
    torch.testing.assert_close(
        trace[..., :1], expected, rtol=4 * limits.eps, atol=0, equal_nan=True
    )


def test_operands_that_do_not_fit_are_refused(dtype):
    def zeros(*shape):
        return torch.zeros(shape, dtype=dtype)

    with pytest.raises(RuntimeError, match="do not grow"):
        Layer("gru", [1, 2], zeros(6, 2), ())
    with pytest.raises(RuntimeError, match="expects"):
        Layer("gru", [2, 1], zeros(5, 2), ())
    layer = Layer("gru", [2, 1], zeros(6, 2), ())
    for from_input, bias, initial in [
        (zeros(2, 6), None, [zeros(2, 2)]),
        (zeros(3, 6), zeros(5), [zeros(2, 2)]),
        (zeros(3, 6), None, [zeros(1, 2)]),
        (zeros(3, 6), None, [zeros(2, 2)] * 2),
        (zeros(3, 6), None, [zeros(2, 2).half()]),
    ]:
        with pytest.raises(RuntimeError, match="expects"):
            layer.forward(from_input, bias, initial, keeps_trace=False)
    rest = [zeros(3, 2)], zeros(3, 8), [zeros(3, 2)]
    for w_ih, rows in [(zeros(6, 4), zeros(2, 4)), (zeros(6, 3), zeros(3, 4))]:
        with pytest.raises(RuntimeError, match="expects"):
            layer.gradients([True] * 5, w_ih, rows, *rest)
