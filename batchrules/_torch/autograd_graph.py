"""Where a tensor or a backward op stands in autograd's graph, whose nodes are numbered in order."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import layers

_C: Any = torch._C


def next_node_number() -> int:
    return _C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """The node whose backward is running, if any."""
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def tracked_before(tensor: Tensor, node_number: int, level: int) -> bool:
    """Whether a ``grad`` inside ``level`` has tracked the tensor since before that node."""
    with _C.DisableTorchFunction():  # A mode could answer for another tensor.
        for layer in layers.peel(tensor):
            if _C._functorch.maybe_get_level(layer) > level and layer.requires_grad:
                node: Any = layer.grad_fn
                if node is None or node._sequence_nr() < node_number:
                    return True
    return False


def forward_mode_enabled() -> contextlib.AbstractContextManager[Any]:
    """A custom ``jvp`` runs with forward mode off, which hides it from an outer ``jvp``."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def forward_mode_disabled() -> contextlib.AbstractContextManager[Any]:
    return torch.autograd.forward_ad._set_fwd_grad_enabled(False)


def reaches(outputs: Sequence[Tensor], source: Tensor, avoiding: Tensor | None) -> bool:
    """Whether a gradient flows from ``outputs`` to ``source`` other than through ``avoiding``."""
    goal = torch.autograd.graph.get_gradient_edge(source).node
    seen: set[Any] = {None, None if avoiding is None else avoiding.grad_fn}
    pending = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]  # type: ignore[union-attr]
    return goal in seen
