"""Walking the arguments and results of a call."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from batchrules._torch.dispatcher import OpOverload
from batchrules.core.batched import Batched
from batchrules.core.results import map_batched, map_instances
from batchrules.core.signature import signature


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply ``function`` to each tensor in nested lists, tuples and dicts."""
    return map_instances(Tensor, function, value)


def operands_of(*values: Any) -> list[Batched]:
    """Each ``Batched`` in nested lists, tuples and dicts."""
    found: list[Batched] = []
    map_batched(found.append, values)
    return found


def named_arguments(op: OpOverload, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call, by their names in the schema of ``op``."""
    return dict(zip(signature(op).names.values(), args, strict=False)) | kwargs
