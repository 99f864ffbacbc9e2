"""A recurrent layer's two passes, each as one kernel.

These are no ops. They are the inside of an ``autograd.Function``, and serve only where nothing
records or traces it. Tensors are ``(*slices, rows, features)``, with the rows of a packed sequence.
A weight has the same leading dims, or none if all slices share it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules._torch import thread_flags
from batchrules.native import library, op

# The widest strip of ``cpp/product.h``, in any build.
_STRIP_COLUMNS = 32
# Kept in step with ``cpp/product.h`` and ``cpp/blocks.h``.
_TILE_ROWS, _BLOCK_ROWS = 6, 96
# The gradients of the gates of the slices that go together should stay in a core's own cache.
_MOST_GATE_BYTES = 2**20
# A slice is one thread's work there.
_FEWEST_SLICES = 4
# Each thread reads all of a weight at every step, and larger ones do not stay in its cache.
_MOST_WEIGHT_BYTES = 2**20
# Laying a weight out takes a step to repay for each this many bytes.
_BYTES_PER_STEP = 2**16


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


def serves(steps: int, w_hh: Tensor, *tensors: Tensor) -> bool:
    return (
        op.serves_directly(w_hh, *tensors)
        and all(tensor.numel() for tensor in (w_hh, *tensors))
        and w_hh.size(-2) * w_hh.size(-1) * w_hh.element_size()
        <= min(_MOST_WEIGHT_BYTES, steps * _BYTES_PER_STEP)
    )


def may_form_gradients(w_ih: Tensor) -> bool:
    """Whether to try ``Layer.gradients``. Under ``factored()`` the products must stay ops."""
    is_wanted = w_ih.is_cpu and w_ih.dim() == 2 and not thread_flags.is_set(thread_flags.FACTORED)
    return is_wanted and isinstance(library.current(), library.Library)


class Layer:
    """``sizes`` counts the sequences that reach each step. A trace has its parts side by side."""

    def __init__(self, cell: str, sizes: Sequence[int], w_hh: Tensor, slices: op.Shape) -> None:
        if sizes[-1] < 0 or any(a < b for a, b in itertools.pairwise(sizes)):
            raise RuntimeError(f"expected batch sizes that do not grow, but got {sizes}")
        self._cell, self._w_hh, self._slices = CELLS[cell], w_hh, slices
        self._plan = list(CELLS).index(cell), tuple(sizes), len(sizes)
        self._rows, self._sequences, self._units = sum(sizes), sizes[0], w_hh.size(-1)
        self._gates = self._cell.gates * self._units
        self._models = slices if w_hh.dim() > 2 else ()
        self._check(w_hh, (*self._models, self._gates, self._units))

    def forward(
        self, from_input: Tensor, bias: Tensor | None, initial: Sequence[Tensor], keeps_trace: bool
    ) -> tuple[Tensor, ...]:
        """Each part of the state after every step, then the trace if that is kept."""
        from_input = self._dense(from_input, self._rows, self._gates)
        return self._go_forward(from_input, bias, initial, keeps_trace, [])

    def projects(self, w_ih: Tensor) -> bool:
        """Whether ``forward_from_rows`` serves: many sequences must share a small weight."""
        are_many = math.prod(self._slices) * self._sequences >= 4 * _TILE_ROWS
        return are_many and not self._models and w_ih.nbytes <= _MOST_WEIGHT_BYTES // 4

    def forward_from_rows(
        self,
        rows: Tensor,
        w_ih: Tensor,
        b_ih: Tensor | None,
        b_hh: Tensor | None,
        initial: Sequence[Tensor],
        keeps_trace: bool,
    ) -> tuple[Tensor, ...]:
        """``forward``, which makes the input's share of the gates step by step, in the cache."""
        self._check(w_ih, (self._gates, rows.size(-1)))
        rows, room = self._dense(rows, self._rows, w_ih.size(1)), self._gates_room()
        projection = [rows, self._strips(w_ih.mT), self._bias(b_ih, room)]
        return self._go_forward(room, b_hh, initial, keeps_trace, projection)

    def backward(
        self, before: Sequence[Tensor], trace: Tensor, grads: Sequence[Tensor]
    ) -> tuple[Tensor | None, ...]:
        """The gradients of the input's share of the gates, of the hidden state's (None if it is
        the same) and of the initial state's parts."""
        from_input = self._new(self._rows, self._gates)
        from_hidden = torch.empty_like(from_input) if self._cell.shares_differ else None
        carried = self._go_back("recurrent_backward", from_input, from_hidden, before, trace, grads)
        return from_input, from_hidden, *carried

    def has_gradients(self) -> bool:
        """Whether ``gradients`` serves: it needs several slices, of which a few fit the cache."""
        size = self._group() * self._rows * self._gates * self._w_hh.element_size()
        return (
            0 < self._sequences <= _BLOCK_ROWS
            and size * (1 + self._cell.shares_differ) <= _MOST_GATE_BYTES
            and math.prod(self._slices) >= _FEWEST_SLICES
        )

    def gradients(
        self,
        wanted: Sequence[bool],
        w_ih: Tensor,
        rows: Tensor,
        before: Sequence[Tensor],
        trace: Tensor,
        grads: Sequence[Tensor],
    ) -> tuple[Tensor | None, ...]:
        """For each slice, those that are ``wanted`` of the gradients of ``w_ih``, ``w_hh``, their
        biases and the input's ``rows``. Then those of the initial state's parts."""
        gates, inputs = self._gates, rows.size(-1)
        if not 0 < self._sequences <= _BLOCK_ROWS:
            raise RuntimeError(f"a recurrent layer expects up to {_BLOCK_ROWS} sequences a slice")
        self._check(w_ih, (*self._models, gates, inputs))
        shapes = (gates, inputs), (gates, self._units), (gates,), (gates,), (self._rows, inputs)
        results = [
            self._new(*shape[:-1], shape[-1] * is_wanted)
            for shape, is_wanted in zip(shapes, wanted, strict=True)
        ]
        room = w_ih.new_empty(torch.get_num_threads(), self._group(), self._rows, gates)
        more_room = torch.empty_like(room) if self._cell.shares_differ else None
        factors = self._dense(rows, self._rows, inputs), w_ih.expand(*self._slices, -1, -1)
        operands = room, more_room, before, trace, grads, results, *factors
        carried = self._go_back("recurrent_gradients", *operands)
        return *(x if need else None for x, need in zip(results, wanted, strict=True)), *carried

    def _group(self) -> int:
        """How many slices go through the steps together."""
        return 1 if self._models else max(_TILE_ROWS // max(self._sequences, 1), 1)

    def _go_forward(
        self,
        from_input: Tensor,
        bias: Tensor | None,
        initial: Sequence[Tensor],
        keeps_trace: bool,
        projection: list[Tensor],
    ) -> tuple[Tensor, ...]:
        cell, rows, units = self._cell, self._rows, self._units
        results = [self._new(rows, units) for _ in range(cell.state_parts)]
        if keeps_trace:
            results.append(self._new(rows, cell.trace_parts * units))
        from_hidden = self._gates_room()
        library.call(
            "recurrent",
            *self._plan,
            results,
            keeps_trace,
            from_hidden,
            from_input,
            self._strips(self._w_hh.mT),
            self._bias(bias, from_hidden),
            self._state(initial, self._sequences),
            projection,
            bool(projection),
        )
        return tuple(results)

    def _gates_room(self) -> Tensor:
        return self._new(self._sequences, self._gates)

    def _bias(self, bias: Tensor | None, room: Tensor) -> Tensor:
        if bias is None:
            return room.new_zeros(self._gates).expand_as(room)
        self._check(bias, (*self._models, self._gates))
        return op.dense_rows(bias).unsqueeze(-2).expand_as(room)

    def _go_back(
        self,
        kernel: str,
        from_input: Tensor,
        from_hidden: Tensor | None,
        before: Sequence[Tensor],
        trace: Tensor,
        grads: Sequence[Tensor],
        *more: library.Argument,
    ) -> list[Tensor]:
        cell, rows, units = self._cell, self._rows, self._units
        carried = [self._new(self._sequences, units).zero_() for _ in range(cell.state_parts)]
        library.call(
            kernel,
            *self._plan,
            from_input,
            from_input if from_hidden is None else from_hidden,
            carried,
            self._strips(self._w_hh),
            self._state(before, rows),
            self._dense(trace, rows, cell.trace_parts * units),
            self._state(grads, rows),
            *more,
        )
        return carried

    def _strips(self, matrices: Tensor) -> Tensor:
        """The right factors of all steps, laid out for them. One that slices share stays one."""
        for dim in range(matrices.dim() - 2):
            if matrices.stride(dim) == 0:
                matrices = matrices.narrow(dim, 0, 1)
        *models, depth, columns = matrices.shape
        room = columns + -columns % _STRIP_COLUMNS
        strips = matrices.new_empty(*(models or [1] * len(self._slices)), depth, room)
        library.call("strips", strips, matrices.expand(*strips.shape[:-1], -1))
        return strips

    def _new(self, *shape: int) -> Tensor:
        return self._w_hh.new_empty(*self._slices, *shape)

    def _state(self, parts: Sequence[Tensor], rows: int) -> list[Tensor]:
        if len(parts) != self._cell.state_parts:
            raise RuntimeError(f"a recurrent layer expects {self._cell.state_parts} states")
        return [self._dense(part, rows, self._units) for part in parts]

    def _dense(self, tensor: Tensor, *shape: int) -> Tensor:
        self._check(tensor, (*self._slices, *shape))
        return op.dense_rows(tensor)

    def _check(self, tensor: Tensor, shape: op.Shape) -> None:
        """The kernels trust their arguments."""
        if tensor.shape != shape or tensor.dtype != self._w_hh.dtype:
            raise RuntimeError(
                f"a recurrent layer expects {self._w_hh.dtype} of size {list(shape)}, "
                f"but got {tensor.dtype} of size {list(tensor.shape)}"
            )
