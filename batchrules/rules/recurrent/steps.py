"""Where each time step lies among the rows of a batch of sequences."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


class Steps:
    """The layout of a ``PackedSequence``, along dim -2: step after step, longest sequence first.

    ``sizes`` counts the sequences that reach each step. For equal lengths all sizes are equal.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        if not sizes:
            raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
        self.sizes = sizes
        self._are_equal = sizes[0] == sizes[-1]

    def times(self, copies: int) -> Steps:
        """The layout once every row has become ``copies`` adjacent rows."""
        return Steps([size * copies for size in self.sizes])

    def split(self, *tensors: Tensor) -> Iterator[Sequence[Tensor]]:
        """For each step, its rows of every tensor."""
        return zip(*(rows.split_with_sizes(self.sizes, -2) for rows in tensors), strict=True)

    def previous(self, initial: Tensor, rows: Tensor) -> Tensor:
        """For each row, the one before it in its sequence."""
        if self._are_equal:
            return torch.cat([initial, rows.narrow(-2, 0, rows.size(-2) - self.sizes[0])], -2)
        return torch.cat([initial, *self._continued_and_last(rows)[0::2]], -2)

    def last(self, rows: Tensor) -> Tensor:
        """Each sequence's last row. This may be a view."""
        if self._are_equal:
            return rows.narrow(-2, rows.size(-2) - self.sizes[0], self.sizes[0])
        return torch.cat(self._continued_and_last(rows)[::-2], -2)

    def reverse(self, rows: Tensor) -> Tensor:
        """Each sequence backwards."""
        if self._are_equal:
            by_step = torch.unflatten(rows, -2, (len(self.sizes), self.sizes[0]))
            return by_step.flip(-3).flatten(-3, -2)
        starts = [0, *itertools.accumulate(self.sizes)]
        lengths = [sum(size > i for size in self.sizes) for i in range(self.sizes[0])]
        mirrored = [
            starts[lengths[i] - 1 - step] + i
            for step, size in enumerate(self.sizes)
            for i in range(size)
        ]
        return rows.index_select(-2, torch.tensor(mirrored, device=rows.device))

    def _continued_and_last(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Cut into runs, by turns of rows that have a successor and of rows that have none."""
        runs = [0]
        for size, following in itertools.pairwise(self.sizes):
            runs[-1] += following
            if following != size:
                runs += [size - following, 0]
        return rows.split_with_sizes([*runs, self.sizes[-1]], -2)
