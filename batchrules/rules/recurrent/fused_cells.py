"""CUDA's LSTM and GRU cells, which vmap meets in graphs that were recorded or traced outside it.

Their rows are independent. Only the biases are not a matter of one row, so the kernels see none
that is batched, and their gradients are summed here.
"""

from __future__ import annotations

from typing import Any

from batchrules.authoring import Batched, Family, OpOverload, aten, merge_first_dim, refuse

family = Family("recurrent")

family.composite(
    aten._thnn_fused_lstm_cell_backward,
    aten._thnn_differentiable_lstm_cell_backward,
    aten._thnn_differentiable_gru_cell_backward,
)


@family.rule(aten._thnn_fused_lstm_cell.default, aten._thnn_fused_gru_cell.default, with_op=True)
def cell(
    op: OpOverload, from_input: Batched, from_hidden: Batched, state: Batched, *biases: Any
) -> Any:
    gates = from_input, from_hidden
    if all(bias is None or bias.is_shared for bias in biases):
        shared = [bias and bias.value for bias in biases]
        return merge_first_dim(op, *gates, state, *shared)
    pairs = list(zip(gates, biases, strict=True))
    if not all(b and (b.shape, b.dtype) == (x.shape[1:], x.dtype) for x, b in pairs):
        return refuse(op, *gates, state, *biases)
    return merge_first_dim(op, *(Batched(x.expand() + b.move(ndim=2)) for x, b in pairs), state)


@family.rule(aten._thnn_fused_lstm_cell_backward_impl.default, with_op=True)
def lstm_backward(op: OpOverload, *args: Any) -> Any:
    *operands, has_bias = args
    gates, memory, _ = merge_first_dim(op, *operands, False)
    return gates, memory, _over_rows(gates) if has_bias and gates else None


@family.rule(aten._thnn_fused_gru_cell_backward.default, with_op=True)
def gru_backward(op: OpOverload, grad: Batched, workspace: Batched, has_bias: bool) -> Any:
    *gates, hidden, _, _ = merge_first_dim(op, grad, workspace, False)
    return *gates, hidden, *(_over_rows(share) if has_bias else None for share in gates)


def _over_rows(gates: Batched) -> Batched:
    return Batched(gates.move().sum(1))
