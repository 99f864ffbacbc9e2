import torch
from torch.nn.utils import rnn

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def _layer(kind, size, dtype=torch.float64):
    """The weights of one layer: ``w_ih``, ``w_hh``, ``b_ih`` and ``b_hh``."""
    gates = _GATES[kind] * size
    shapes = (gates, size), (gates, size), (gates,), (gates,)
    return [rand(*shape, dtype=dtype) / size for shape in shapes]


def _kind(op):
    return op.overloadpacket.__name__.removesuffix("_cell")


def _state(op, hidden):
    return [hidden, hidden.flip(-1)] if _kind(op) == "lstm" else hidden


def _lengths(n):
    return torch.arange(n, 0, -1).clamp(max=n - 1)


@example(aten.lstm_cell, aten.gru_cell, aten.rnn_tanh_cell, aten.rnn_relu_cell)
def cell(op, n):
    size = n // 2
    weights = _layer(_kind(op), size)
    return Call(lambda x, h: op(x, _state(op, h), *weights), rand(2, size), rand(2, size))


@example(aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
def padded(op, n):
    size = n // 2
    w_ih, w_hh, *biases = _layer(_kind(op), size)

    def run(x, h, w_hh):
        return op(x, _state(op, h), [w_ih, w_hh, *biases], True, 1, 0.0, True, False, True)

    return Call(run, rand(2, 3, size), rand(1, 2, size), w_hh)


@example(aten.lstm.data, aten.gru.data, aten.rnn_tanh.data, aten.rnn_relu.data)
def packed(op, n):
    size = n // 2
    weights, batch_sizes = _layer(_kind(op), size) * 2, torch.tensor([2, 2, 1])

    def run(x, h):
        return op(x, batch_sizes, _state(op, h), weights, True, 1, 0.0, True, True)

    return Call(run, rand(5, size), rand(2, 2, size))


def _onednn_layer(size):
    x, hx, cx = (rand(*shape, size, dtype=torch.float32) for shape in [(3, 2), (2,), (2,)])
    return x, *_layer("lstm", size, torch.float32), hx, cx


@example(aten.mkldnn_rnn_layer)
def onednn(op, n):
    x, *rest = _onednn_layer(n // 2)
    return Call(lambda x: op(x, *rest, True, [], 2, n // 2, 1, True, False, False, True)[:3], x)


@example(aten.mkldnn_rnn_layer_backward)
def onednn_backward(op, n):
    size, operands = n // 2, _onednn_layer(n // 2)
    forward = True, [], 2, size, 1, True, False, False, True
    *results, workspace = aten.mkldnn_rnn_layer(*operands, *forward)
    options = True, 2, size, 1, True, True, False, [], False, workspace

    def run(grad_output, grad_cy):
        return op(*operands, *results, grad_output, None, grad_cy, *options)

    return Call(run, torch.randn_like(results[0]), torch.randn_like(results[2]))


@example(aten._pack_padded_sequence)
def pack(op, n):
    lengths = _lengths(n)
    return Call(lambda x: op(x, lengths, True), rand(n, n, 2))


@example(aten._pad_packed_sequence)
def unpack(op, n):
    data, batch_sizes, _, _ = rnn.pack_padded_sequence(rand(n, n, 2), _lengths(n))
    return Call(lambda x: op(x, batch_sizes, True, -1.0, n + 1), data)


@example(aten._pack_padded_sequence_backward)
def pack_backward(op, n):
    data, batch_sizes, _, _ = rnn.pack_padded_sequence(rand(n + 1, n, 2), _lengths(n))
    return Call(lambda grad: op(grad, [n, n + 1, 2], batch_sizes, True), data)


@example(aten.pad_sequence)
def pad(op, n):
    return Call(op, [rand(n - 1, n), rand(n, n)], True, 2.0, "left")
