"""The ops go by their names, since a torch built without ``torch.distributed`` lacks them all."""

import importlib

from torch import Tensor

from batchrules._torch import layers
from batchrules._torch.dispatcher import OpOverload
from batchrules.core.ops import overloads

WRAP = "_c10d_functional::_wrap_tensor_autograd"


def functional(*names: str) -> list[OpOverload]:
    spaces = "_c10d_functional", "_c10d_functional_autograd"
    return [op for name in names for space in spaces for op in overloads(f"{space}::{name}")]


def serve_wrap_once_defined(operand: Tensor | None = None) -> None:
    """The op that follows each collective exists only once the user has imported its module.

    A trace does not call it, and would be disturbed by new rules.
    """
    if overloads(WRAP) and (operand is None or layers.has_values(operand)):
        importlib.import_module(f"{__package__}.wrap")
