"""oneDNN's LSTM layer, which vmap meets in graphs that were recorded or traced outside it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Family, ask, aten
from batchrules.rules.recurrent.cells import LSTM, Weights
from batchrules.rules.recurrent.networks import run_layer
from batchrules.rules.recurrent.steps import Steps

family = Family("recurrent")


@family.rewrite(aten.mkldnn_rnn_layer)
def lstm_layer(
    input: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor,
    b_hh: Tensor,
    hx: Tensor,
    cx: Tensor,
    reverse: bool,
    batch_sizes: list[int],
    mode: int,
    hidden_size: int,
    num_layers: int,
    has_biases: bool,
    *_: Any,
) -> Sequence[Tensor]:
    """The workspace comes back empty. Under a transform the backward does not read it."""
    if ask.is_constant(input, w_ih, w_hh, b_ih, b_hh, hx, cx):
        return NotImplemented
    results = _layer(reverse, input, w_ih, w_hh, b_ih + b_hh if has_biases else None, hx, cx)
    return *results, torch.empty(0, dtype=torch.uint8, device=input.device)


@family.rewrite(aten.mkldnn_rnn_layer_backward)
def lstm_layer_backward(
    input: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor,
    b_hh: Tensor,
    hx: Tensor,
    cx: Tensor,
    output: Tensor,
    hy: Tensor,
    cy: Tensor,
    grad_output: Tensor | None,
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    reverse: bool,
    mode: int,
    hidden_size: int,
    num_layers: int,
    has_biases: bool,
    *rest: Any,
) -> Sequence[Tensor]:
    """The kernel sums weight gradients over its batch, so run the layer anew and pull back.

    Like the kernel, this works in float32 whatever the operands' dtype.
    """
    operands = input, w_ih, w_hh, b_ih, b_hh, hx, cx, grad_output, grad_hy, grad_cy
    has_workspace = rest[-1] is not None and rest[-1].numel()
    if has_workspace and ask.is_constant(*operands):
        return NotImplemented
    bias = b_ih + b_hh if has_biases else w_hh.new_zeros(w_hh.size(0))
    primals = [tensor.float() for tensor in (input, w_ih, w_hh, bias, hx, cx)]
    results, pull_back = torch.func.vjp(lambda *xs: _layer(reverse, *xs), *primals)[:2]
    grads = tuple(
        torch.zeros_like(result) if grad is None else grad.float()
        for result, grad in zip(results, (grad_output, grad_hy, grad_cy), strict=True)
    )
    *by_input_and_weights, by_bias, by_hx, by_cx = pull_back(grads)
    return *by_input_and_weights, by_bias, by_bias.clone(), by_hx, by_cx


def _layer(
    reverse: bool,
    input: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    bias: Tensor | None,
    hx: Tensor,
    cx: Tensor,
) -> Sequence[Tensor]:
    length, width, _ = input.shape
    state = [part.reshape(width, w_hh.size(1)) for part in (hx, cx)]
    steps, weights = Steps([width] * length), Weights(w_ih, w_hh, bias)
    rows, hy, cy = run_layer(LSTM(), steps, weights, input.flatten(0, 1), state, reverse)
    output = torch.unflatten(rows, 0, (length, width)).contiguous()
    return output, hy.view_as(hx).clone(), cy.view_as(cx).clone()  # No views of the output.
