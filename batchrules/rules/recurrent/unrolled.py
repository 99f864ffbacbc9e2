"""A layer's two passes over the steps, in plain ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules.rules.recurrent.cells import Cell, Tensors, Weights
from batchrules.rules.recurrent.steps import Steps


@dataclass(frozen=True)
class Plan:
    """All of a layer but its tensors."""

    cell: Cell
    steps: Steps
    keeps_trace: bool = False
    # In a backward pass, which of the weights and the input's rows want a gradient.
    wanted: tuple[bool, ...] = ()


def forward(plan: Plan, weights: Weights, rows: Tensor, state: Tensors) -> tuple[Tensor, ...]:
    """Each part of the state after every step, then of the trace if that is kept."""
    history = []
    for (from_input,) in plan.steps.split(weights.from_input(rows)):
        if from_input.size(-2) != state[0].size(-2):
            state = [part.narrow(-2, 0, from_input.size(-2)) for part in state]
        state, trace = plan.cell.step(from_input, weights.from_hidden(state[0]), state)
        if weights.projection is not None:
            state = [state[0] @ weights.projection.mT, *state[1:]]
        history.append((*state, *trace) if plan.keeps_trace else state)
    return _joined(history)


def backward(
    plan: Plan, weights: Weights, before: Tensors, trace: Tensors, grads: Tensors
) -> tuple[Any, ...]:
    """Takes, for every step, the state before it, its trace and the gradient of its result.

    Returns the gradients of the input's share of the gates, of the hidden state's (None if it is
    the same), of the projection's result (None without one) and of the initial state's parts.
    """
    cell, steps = plan.cell, plan.steps
    remaining = list(
        zip(steps.split(*cell.slopes(before, trace)), steps.split(*grads), strict=True)
    )
    carried: list[Any] = [None] * len(grads)
    history = []
    while remaining:
        slopes, own = remaining.pop()
        total = list(map(_add_carried, own, carried))
        projected = None
        if weights.projection is not None:
            projected, total[0] = total[0], total[0] @ weights.projection
        from_input, from_hidden, bypass = cell.step_back(slopes, total)
        carried = [_add_carried(from_hidden @ weights.w_hh, bypass[0]), *bypass[1:]]
        history.append((from_input, None if from_hidden is from_input else from_hidden, projected))
    del slopes  # The last view of the largest temporaries, which joining can now reuse.
    return *_joined(history[::-1]), *carried


def _add_carried(grad: Tensor, carried: Tensor | None) -> Tensor:
    """The later step that ``carried`` comes from may have fewer rows."""
    if carried is None:
        return grad
    ended = grad.size(-2) - carried.size(-2)
    return grad + (F.pad(carried, (0, 0, 0, ended)) if ended else carried)


def _joined(history: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    columns = zip(*history, strict=True)
    return tuple(None if rows[0] is None else torch.cat(rows, -2) for rows in columns)
