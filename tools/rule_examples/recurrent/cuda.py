import torch

from batchrules.authoring import aten
from tools.recurrent_stand_ins import MODES, cuda_recurrent
from tools.rule_examples import Call, example, rand


@example(aten._cudnn_rnn_backward.default, context=cuda_recurrent)
def cudnn_backward(op, n):
    size = n // 2
    x, hx, cx = rand(3, 2, size), rand(1, 2, size), rand(1, 2, size)
    weights = [rand(4 * size, *columns) / size for columns in ([size], [size], [], [])]
    options = MODES["LSTM"], size, 0, 1, False, 0.0, True, False, [], None
    output, _, _, reserve, buffer = aten._cudnn_rnn(x, weights, 4, None, hx, cx, *options)

    def run(grad_output, grad_cy):
        operands = x, weights, 4, buffer, hx, cx, output, grad_output, None, grad_cy
        return op(*operands, *options, reserve.clone(), [True] * 4)  # cuDNN spoils its reserve.

    return Call(run, rand(*output.shape), rand(*cx.shape))


def _cell_operands(op, n):
    gates = (4 if "lstm" in op.name() else 3) * (n // 2)
    return rand(n, gates), rand(n, gates), rand(n, n // 2), rand(gates), rand(gates)


@example(
    aten._thnn_fused_lstm_cell.default, aten._thnn_fused_gru_cell.default, context=cuda_recurrent
)
def fused_cell(op, n):
    return Call(lambda *operands: op(*operands)[:-1], *_cell_operands(op, n))


@example(
    aten._thnn_fused_lstm_cell_backward,
    aten._thnn_fused_lstm_cell_backward_impl.default,
    context=cuda_recurrent,
)
def fused_lstm_backward(op, n):
    operands = _cell_operands(op, n)
    hidden, memory, workspace = aten._thnn_fused_lstm_cell(*operands)

    @torch.no_grad()  # Otherwise autograd calls the differentiable one.
    def run(by_hidden, by_memory, workspace):
        return op(by_hidden, by_memory, operands[2], memory, workspace, True)

    return Call(run, rand(*hidden.shape), rand(*memory.shape), workspace)


@example(aten._thnn_fused_gru_cell_backward.default, context=cuda_recurrent)
def fused_gru_backward(op, n):
    hidden, workspace = aten._thnn_fused_gru_cell(*_cell_operands(op, n))
    return Call(op, rand(*hidden.shape), workspace, True)


@example(aten._thnn_differentiable_lstm_cell_backward)
def differentiable_lstm_backward(op, n):
    *gates, memory, input_bias, hidden_bias = _cell_operands(op, n)
    saved = *gates, input_bias, hidden_bias, memory, rand(*memory.shape)
    return Call(lambda *grads: op(*grads, *saved), rand(*memory.shape), rand(*memory.shape))


@example(aten._thnn_differentiable_gru_cell_backward)
def differentiable_gru_backward(op, n):
    saved = _cell_operands(op, n)
    return Call(lambda grad: op(grad, *saved), rand(*saved[2].shape))
