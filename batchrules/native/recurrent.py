"""A recurrent layer's two passes, each as one kernel.

These are no ops. They are the inside of an ``autograd.Function``, and serve only where nothing
records or traces it. Tensors are ``(*models, rows, features)``, with the rows of a packed sequence.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules._torch import custom_ops
from batchrules.native import library, op

# The widest strip of ``cpp/product.h``, in any build.
_STRIP_COLUMNS = 32
_MOST_WEIGHT_BYTES = 2**40


class _Cell(NamedTuple):
    gates: int
    state_parts: int
    trace_parts: int
    shares_differ: bool = False


# Kept in step with ``cpp/cells.h``.
CELLS = {
    "lstm": _Cell(4, 2, 5),
    "gru": _Cell(3, 1, 4, shares_differ=True),
    "rnn_tanh": _Cell(1, 1, 1),
    "rnn_relu": _Cell(1, 1, 1),
}


def serves(w_hh: Tensor, *tensors: Tensor) -> bool:
    return (
        custom_ops.are_bare(w_hh, *tensors)
        and op.serves(w_hh, *tensors)
        and all(tensor.numel() for tensor in (w_hh, *tensors))
        and w_hh.size(-2) * w_hh.size(-1) * w_hh.element_size() <= _MOST_WEIGHT_BYTES
    )


class Layer:
    """``sizes`` counts the sequences that reach each step."""

    def __init__(self, cell: str, sizes: Sequence[int], w_hh: Tensor) -> None:
        if sizes[-1] < 0 or any(a < b for a, b in itertools.pairwise(sizes)):
            raise RuntimeError(f"expected batch sizes that do not grow, but got {sizes}")
        self._cell, self._w_hh = CELLS[cell], w_hh
        self._plan = list(CELLS).index(cell), tuple(sizes), len(sizes)
        self._models, self._units = w_hh.shape[:-2], w_hh.size(-1)
        self._rows, self._sequences = sum(sizes), sizes[0]
        self._gates = self._cell.gates * self._units
        self._check([w_hh], 1, self._gates, self._units)

    def forward(
        self, from_input: Tensor, bias: Tensor | None, initial: Sequence[Tensor], keeps_trace: bool
    ) -> tuple[Tensor, ...]:
        """Each part of the state after every step, then of the trace if that is kept."""
        cell = self._cell
        if bias is None:
            bias = from_input.new_zeros(self._gates).expand(*self._models, -1)
        count = cell.state_parts + keeps_trace * cell.trace_parts
        results = [self._new(self._rows, self._units) for _ in range(count)]
        library.call(
            "recurrent",
            *self._plan,
            results,
            self._new(self._sequences, self._gates),
            *self._dense([from_input], 1, self._rows, self._gates),
            _strips(self._w_hh.mT),
            *self._dense([bias], 1, self._gates),
            self._dense(initial, cell.state_parts, self._sequences, self._units),
            keeps_trace,
        )
        return tuple(results)

    def backward(
        self, before: Sequence[Tensor], trace: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> tuple[Tensor | None, ...]:
        """The gradients of the input's share of the gates, of the hidden state's (None if it is
        the same) and of the initial state's parts."""
        cell, shape = self._cell, (self._rows, self._units)
        from_input = self._new(self._rows, self._gates)
        from_hidden = torch.empty_like(from_input) if cell.shares_differ else None
        carried = [self._new(self._sequences, self._units).zero_() for _ in range(cell.state_parts)]
        library.call(
            "recurrent_backward",
            *self._plan,
            from_input,
            from_input if from_hidden is None else from_hidden,
            carried,
            _strips(self._w_hh),
            self._dense(before, cell.state_parts, *shape),
            self._dense(trace, cell.trace_parts, *shape),
            self._dense(grads, cell.state_parts, *shape),
        )
        return from_input, from_hidden, *carried

    def _new(self, *shape: int) -> Tensor:
        return self._w_hh.new_empty(*self._models, *shape)

    def _dense(self, tensors: Sequence[Tensor], count: int, *shape: int) -> list[Tensor]:
        self._check(tensors, count, *shape)
        return [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]

    def _check(self, tensors: Sequence[Tensor], count: int, *shape: int) -> None:
        """The kernels trust their arguments."""
        expected = [((*self._models, *shape), self._w_hh.dtype)] * count
        found = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
        if found != expected:
            raise RuntimeError(f"a recurrent layer expects {expected}, but got {found}")


def _strips(matrices: Tensor) -> Tensor:
    """The right factors of many products, laid out for them. One that models share stays one."""
    *models, depth, columns = matrices.shape
    for dim in range(len(models)):
        if matrices.stride(dim) == 0:
            matrices = matrices.narrow(dim, 0, 1)
    room = depth * (columns + -columns % _STRIP_COLUMNS)
    strips = matrices.new_empty(*matrices.shape[:-2], room)
    library.call("strips", strips, matrices)
    return strips
