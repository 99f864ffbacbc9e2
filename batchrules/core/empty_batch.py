"""Empty batches, which many kernels refuse or crash on, and which make ``split`` ambiguous."""

from typing import Any

import torch

from batchrules.core.batched import Batched
from batchrules.core.registry import Function
from batchrules.core.results import map_batched


def on_stand_in(rule: Function) -> Function:
    """Run ``rule`` on one slice of zeros for the shapes and dtypes, and keep none of it."""

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_batched(_one_slice, (args, kwargs))
        return map_batched(_no_slice, rule(*args, **kwargs))

    return run


def _one_slice(operand: Batched) -> Batched:
    value = operand.value
    if not operand.is_shared:
        # Concatenating keeps the result connected to the operand for autograd.
        return Batched(torch.cat([operand.move(), value.new_zeros(1, *operand.shape)]))
    if value.layout == torch.strided and (value.is_floating_point() or value.is_complex()):
        # The same values, but a NaN that the zeros cause cannot flow back as a gradient.
        value = torch.where(value.new_ones((), dtype=torch.bool), value.detach(), value)
    return Batched(value, None)


def _no_slice(result: Batched) -> Batched:
    return result if result.is_shared else Batched(result.move()[:0])
