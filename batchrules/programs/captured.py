"""Writes to a tensor from outside a ``grad``, such as a module's buffer.

``torch.func`` refuses them all. Plain autograd does not, and those that carry no derivative are
harmless.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from batchrules._torch import layers, wrappers
from batchrules.programs import calls
from batchrules.programs.calls import Args, Function, Kwargs


def write(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Make the call, which writes in place."""
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if "would mutate a captured Tensor" not in str(error) or _has_derivative(args, kwargs):
            raise
    aliases = {id(x): (x, wrappers.writable(x)) for x in calls.targets(func, args, kwargs)}
    args, kwargs = calls.replaced(lambda x: aliases.get(id(x), (x, x))[1], args, kwargs)
    result = func(*args, **kwargs)
    return next((target for target, alias in aliases.values() if alias is result), result)


def _has_derivative(args: Args, kwargs: Kwargs) -> bool:
    operands = list(calls.operands(args, kwargs))
    return layers.records_grad(*operands) or (
        layers.in_forward_mode() and any(map(_has_tangent, operands))
    )


def _has_tangent(tensor: Tensor) -> bool:
    """Only the innermost ``jvp`` can be asked, so with more of them it may well have one."""
    is_nested = layers.transforms().count("Jvp") > 1 and tensor.is_floating_point()
    return is_nested or forward_ad.unpack_dual(tensor).tangent is not None
