"""Telling a weight's gradient from an activation's, by where autograd will take it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

_C: Any = torch._C

_LEAF = "torch::autograd::AccumulateGrad"
# The nodes that rearrange, cast, scale or add. They leave a product of factors one.
_PASSING = frozenset(
    f"{name}Backward"
    for names in (
        "Alias Clone Expand Permute ReshapeAlias Squeeze T Transpose UnsafeView Unsqueeze View",
        "Cat Select Slice Split SplitWithSizes Stack Unbind",
        "Add Div Mul Neg Sub ToCopy",
    )
    for name in names.split()
)
_MOST_NODES = 32


def awaits_gradient(shape: Sequence[int]) -> bool:
    """Whether the running backward node owes a leaf a gradient of about this shape.

    The node does not say which of its results is being computed, so this can err either way.
    """
    node = _C._current_autograd_node()
    if node is None:
        return False
    return any(
        edge is not None
        and math.prod(edge._input_metadata[slot].shape) == math.prod(shape)
        and _ends_in_leaves(edge)
        for edge, slot in node.next_functions
    )


def _ends_in_leaves(start: Any) -> bool:
    nodes = [start]
    for node in nodes:
        name = node.name()
        if name != _LEAF:
            if name.rstrip("0123456789") not in _PASSING or len(nodes) > _MOST_NODES:
                return False
            nodes += [edge for edge, _ in node.next_functions if edge is not None]
    return True
