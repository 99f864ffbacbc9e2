"""The backward of cuDNN's networks, which vmap meets in graphs that were recorded outside it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Family, OpOverload, aten, gradients, named_arguments, per_sample

family = Family("recurrent")

# By cuDNN's number for each kind of cell.
_NETWORKS = (aten.rnn_relu, aten.rnn_tanh, aten.lstm, aten.gru)


@family.rule(aten._cudnn_rnn_backward.default, with_op=True)
def network_backward(op: OpOverload, *args: Any) -> Any:
    """The kernel sums weight gradients over its batch, so run the network anew and pull back."""
    named = named_arguments(op, *args)
    if not named["train"]:
        raise RuntimeError("cuDNN's recurrent networks have a backward only in training mode")
    if named["dropout"] and named["num_layers"] > 1:
        raise RuntimeError(
            "vmap: cuDNN keeps a recurrent network's dropout masks to itself, so a graph that it "
            "recorded takes one cotangent at a time. Use torch.func.vjp or jacrev, which record "
            "their own graph."
        )
    return per_sample(_pull_back, **named)


def _pull_back(
    input: Tensor,
    hx: Tensor,
    cx: Tensor | None,
    weight: list[Tensor],
    output: Tensor,
    grad_output: Tensor | None,
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    output_mask: list[bool],
    **options: Any,
) -> tuple[Any, ...]:
    def network(input: Tensor, hx: Tensor, cx: Tensor | None, *weights: Tensor) -> Any:
        return _network(input, hx if cx is None else [hx, cx], weights, **options)

    pairs = (grad_output, output), (grad_hy, hx), (grad_cy, cx)
    cotangents = tuple(
        torch.zeros_like(like) if grad is None else grad for grad, like in pairs if like is not None
    )
    wanted = True, True, cx is not None, *[output_mask[3]] * len(weight)
    found = gradients(network, (input, hx, cx, *weight), cotangents, wanted)
    return *found[:3], list(found[3:]) if output_mask[3] else []


def _network(
    input: Tensor,
    state: Tensor | list[Tensor],
    weights: tuple[Tensor, ...],
    *,
    mode: int,
    weight_stride0: int,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
    batch_sizes: list[int],
    **_: Any,
) -> tuple[Tensor, ...]:
    # A layer has two matrices, and perhaps a projection.
    has_biases = weight_stride0 > 3
    layers = weights, has_biases, num_layers, 0.0, True, bidirectional
    if batch_sizes:
        return _NETWORKS[mode].data(input, torch.tensor(batch_sizes, device="cpu"), state, *layers)
    return _NETWORKS[mode].input(input, state, *layers, batch_first)
