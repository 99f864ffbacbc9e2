"""CPU stand-ins for cuDNN's recurrent networks and CUDA's fused cells, with their demands."""

import torch

from tools.stand_ins import demand, stand_ins

NETWORKS = torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru
MODES = {"RNN_RELU": 0, "RNN_TANH": 1, "LSTM": 2, "GRU": 3}


def cuda_recurrent():
    return stand_ins(
        _cudnn_rnn=_cudnn,
        _cudnn_rnn_backward=_cudnn_backward,
        _thnn_fused_lstm_cell=_lstm,
        _thnn_fused_lstm_cell_backward_impl=_lstm_backward,
        _thnn_fused_gru_cell=_gru,
        _thnn_fused_gru_cell_backward=_gru_backward,
    )


def _cudnn(x, weights, per_layer, _buffer, hx, cx, *options):
    output, hy, *cy = _network(x, weights, per_layer, hx, cx, *options)
    reserve, buffer = torch.empty(1, dtype=torch.uint8), torch.cat([w.flatten() for w in weights])
    return output, hy, cy[0] if cy else hx.new_empty(0), reserve, buffer


def _network(x, weights, per_layer, hx, cx, mode, _hidden, _projected, layers, *options):
    batch_first, dropout, train, bidirectional, batch_sizes, _ = options
    demand(hx.is_contiguous() and (cx is None or cx.is_contiguous()), "a dense state")
    state = hx if cx is None else (hx, cx)
    rest = state, weights, per_layer >= 4, layers, dropout, train, bidirectional
    if batch_sizes:
        return NETWORKS[mode](x, torch.tensor(batch_sizes), *rest)
    return NETWORKS[mode](x, *rest, batch_first)


def _cudnn_backward(x, weights, per_layer, _buffer, hx, cx, _output, *rest):
    grads, options, wanted = rest[:3], rest[3:-2], rest[-1]
    demand(options[6], "training mode")
    autograd = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
        leaves = [t if t is None else t.detach().requires_grad_() for t in (x, hx, cx, *weights)]
        results = _network(leaves[0], leaves[3:], per_layer, *leaves[1:3], *options)
        pairs = zip(results, grads, strict=False)
        sum((y * (0 if grad is None else grad)).sum() for y, grad in pairs).backward()
    found = [leaf if leaf is None else leaf.grad for leaf in leaves]
    return *found[:3], found[3:] if wanted[3] else []


def _biased(count, from_input, from_hidden, state, input_bias, hidden_bias):
    demand(from_input.dim() == state.dim() == 2, "matrices")
    demand(from_input.shape == from_hidden.shape, "two shares of one shape")
    demand(from_input.numel() == count * state.numel(), f"{count} gates")
    demand(from_input.dtype == from_hidden.dtype == state.dtype, "one dtype")
    if input_bias is None:
        return from_input, from_hidden
    demand(hidden_bias is not None, "both biases")
    demand(input_bias.shape == hidden_bias.shape == from_input.shape[1:], "one bias a gate")
    return from_input + input_bias, from_hidden + hidden_bias


def _lstm(from_input, from_hidden, memory, input_bias=None, hidden_bias=None):
    gates = sum(_biased(4, from_input, from_hidden, memory, input_bias, hidden_bias))
    i, f, c, o = gates.chunk(4, 1)
    i, f, c, o = i.sigmoid(), f.sigmoid(), c.tanh(), o.sigmoid()
    memory = f * memory + i * c
    return _dense(o * memory.tanh(), memory, torch.cat([i, f, c, o], 1))


def _lstm_backward(by_hidden, by_memory, before, after, workspace, has_bias):
    grads = [grad for grad in (by_hidden, by_memory) if grad is not None]
    if not grads:
        return None, None, None
    demand(all(x.dim() == 2 and x.shape == before.shape for x in (*grads, after)), "one shape")
    demand(workspace.dim() == 2 and workspace.numel() == 4 * before.numel(), "four gates")
    by_hidden, by_memory = (0 if grad is None else grad for grad in (by_hidden, by_memory))
    (i, f, c, o), squashed = workspace.chunk(4, 1), after.tanh()
    total = by_memory + by_hidden * o * (1 - squashed**2)
    parts = total * c * i * (1 - i), total * before * f * (1 - f), total * i * (1 - c**2)
    gates = torch.cat([*parts, by_hidden * squashed * o * (1 - o)], 1)
    return *_dense(gates, total * f), gates.sum(0) if has_bias else None


def _gru(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = (
        s.chunk(3, 1) for s in _biased(3, from_input, from_hidden, hidden, input_bias, hidden_bias)
    )
    r, z = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    n = (x[2] + r * h[2]).tanh()
    return _dense(n + z * (hidden - n), torch.cat([r, z, n, hidden, h[2]], 1))


def _gru_backward(grad, workspace, has_bias):
    demand(grad.dim() == 2 and workspace.shape == (len(grad), 5 * grad.size(1)), "five parts")
    r, z, n, hidden, recalled = workspace.chunk(5, 1)
    by_n = grad * (1 - z) * (1 - n**2)
    both = by_n * recalled * r * (1 - r), grad * (hidden - n) * z * (1 - z)
    shares = torch.cat([*both, by_n], 1), torch.cat([*both, by_n * r], 1)
    return *_dense(*shares, grad * z), *(share.sum(0) if has_bias else None for share in shares)


def _dense(*results):
    return tuple(result.contiguous() for result in results)
