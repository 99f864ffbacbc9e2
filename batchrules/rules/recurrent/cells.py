"""One step of each kind of cell, and that step's derivative.

A tensor here is ``(*models, rows, features)``, and a weight has the same leading dims. A cell's
gates are the sum of two shares: one from the input and one from the hidden state.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules.authoring import aten

Tensors = Sequence[Tensor]


class Weights(NamedTuple):
    """One direction of one layer."""

    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None
    projection: Tensor | None = None

    def from_input(self, rows: Tensor) -> Tensor:
        return _linear(rows, self.w_ih, self.b_ih)

    def from_hidden(self, rows: Tensor) -> Tensor:
        return _linear(rows, self.w_hh, self.b_hh)


class Step(NamedTuple):
    """The next state, before any projection, and the values on the way that ``slopes`` needs."""

    state: Tensors
    trace: Tensors


class StepGrads(NamedTuple):
    """The gradients of the gates' two shares, and of the earlier state apart from those."""

    from_input: Tensor
    from_hidden: Tensor
    bypass: Sequence[Tensor | None]


class Cell(ABC):
    # How many tensors a state has. The first is the hidden state.
    state_parts = 1
    # As in the name of its op.
    name: str

    @abstractmethod
    def step(self, from_input: Tensor, from_hidden: Tensor, state: Tensors) -> Step: ...

    @abstractmethod
    def slopes(self, state: Tensors, trace: Tensors) -> Tensors:
        """The factors that ``step_back`` applies. One call serves the rows of every step."""

    @abstractmethod
    def step_back(self, slopes: Tensors, grads: Tensors) -> StepGrads:
        """The derivative of ``step``, given the gradients of the state that it returned."""

    def apply(self, weights: Weights, rows: Tensor, state: Tensors) -> Step:
        return self.step(weights.from_input(rows), weights.from_hidden(state[0]), state)


class LSTM(Cell):
    name, state_parts = "lstm", 2

    def step(self, from_input: Tensor, from_hidden: Tensor, state: Tensors) -> Step:
        admit, keep, candidate, emit = (from_input + from_hidden).chunk(4, -1)
        admit, keep, emit = admit.sigmoid(), keep.sigmoid(), emit.sigmoid()
        candidate = candidate.tanh()
        memory = torch.addcmul(keep * state[1], admit, candidate)
        squashed = memory.tanh()
        return Step((emit * squashed, memory), (admit, keep, candidate, emit, squashed))

    def slopes(self, state: Tensors, trace: Tensors) -> Tensors:
        admit, keep, candidate, emit, squashed = trace
        by_gate = (
            aten.sigmoid_backward(candidate, admit),
            aten.sigmoid_backward(state[1], keep),
            aten.tanh_backward(admit, candidate),
            aten.sigmoid_backward(squashed, emit),
        )
        return torch.cat(by_gate, -1), aten.tanh_backward(emit, squashed), keep

    def step_back(self, slopes: Tensors, grads: Tensors) -> StepGrads:
        by_gate, hidden_by_memory, keep = slopes
        hidden, memory = grads
        memory = torch.addcmul(memory, hidden, hidden_by_memory)
        gates = torch.cat([memory, memory, memory, hidden], -1) * by_gate
        return StepGrads(gates, gates, (None, memory * keep))


class GRU(Cell):
    name = "gru"

    def step(self, from_input: Tensor, from_hidden: Tensor, state: Tensors) -> Step:
        reset, keep, candidate = from_input.chunk(3, -1)
        more_reset, more_keep, recalled = from_hidden.chunk(3, -1)
        reset, keep = (reset + more_reset).sigmoid(), (keep + more_keep).sigmoid()
        recalled = reset * recalled
        candidate = (candidate + recalled).tanh()
        hidden = torch.addcmul(candidate, keep, state[0] - candidate)
        return Step((hidden,), (reset, keep, recalled, candidate))

    def slopes(self, state: Tensors, trace: Tensors) -> Tensors:
        reset, keep, recalled, candidate = trace
        by_candidate = aten.tanh_backward(1 - keep, candidate)
        by_reset = by_candidate * recalled * (1 - reset)
        by_keep = aten.sigmoid_backward(state[0] - candidate, keep)
        by_input = torch.cat([by_reset, by_keep, by_candidate], -1)
        return by_input, torch.cat([by_reset, by_keep, by_candidate * reset], -1), keep

    def step_back(self, slopes: Tensors, grads: Tensors) -> StepGrads:
        by_input, by_hidden, keep = slopes
        (hidden,) = grads
        per_gate = torch.cat([hidden] * 3, -1)
        return StepGrads(per_gate * by_input, per_gate * by_hidden, (hidden * keep,))


class Elman(Cell):
    """The cell of ``nn.RNN``."""

    def __init__(self, relu: bool) -> None:
        self.relu = relu
        self.name = "rnn_relu" if relu else "rnn_tanh"

    def step(self, from_input: Tensor, from_hidden: Tensor, state: Tensors) -> Step:
        gate = from_input + from_hidden
        hidden = gate.relu() if self.relu else gate.tanh()
        return Step((hidden,), (hidden,))

    def slopes(self, state: Tensors, trace: Tensors) -> Tensors:
        return trace

    def step_back(self, slopes: Tensors, grads: Tensors) -> StepGrads:
        if self.relu:
            gate = aten.threshold_backward(grads[0], slopes[0], 0)
        else:
            gate = aten.tanh_backward(grads[0], slopes[0])
        return StepGrads(gate, gate, (None,))


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dim() == 2:
        return F.linear(rows, weight, bias)
    product = rows @ weight.mT
    return product if bias is None else product + bias.unsqueeze(-2).to(product.dtype)
