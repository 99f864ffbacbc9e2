"""Taking an ``autograd.Function`` down through the transforms, without PyTorch's general way.

That builds a class and walks several pytrees for every transform on every call, which takes about
a millisecond for a dozen operands under ``vmap(grad(f))``.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch._functorch.autograd_function import VmapInfo
from torch._functorch.utils import enable_single_level_autograd_function, unwrap_dead_wrappers

from batchrules._torch import custom_ops, layers

_F: Any = torch._C._functorch


def apply_flat(function: Any, *operands: Any) -> tuple[Any, ...]:
    """``function.apply``, for a Function with its own ``vmap``. No operand is a container of
    tensors, and the result is a tuple of new tensors and Nones."""
    operands = unwrap_dead_wrappers(operands)
    layer = _F.peek_interpreter_stack()
    kind = None if layer is None else layer.key()
    if kind == _F.TransformType.Grad:
        with enable_single_level_autograd_function():
            return _under_grad(function).apply(*operands)
    if kind is None and custom_ops.are_bare(*(x for x in operands if isinstance(x, Tensor))):
        return function.forward(*operands)
    if kind != _F.TransformType.Vmap:
        return function.apply(*operands)
    level = layer.level()
    values, dims = custom_ops.unwrap_all(operands, level)
    if all(dim is None for dim in dims):
        return layers.without_innermost(apply_flat, (function, *operands), {})
    vmap = _F.CVmapInterpreterPtr(layer)
    info = VmapInfo(vmap.batchSize(), vmap.randomness().name.lower())
    results = zip(*layers.without_innermost(function.vmap, (info, dims, *values), {}), strict=True)
    return tuple(y if dim is None else layers.wrap(y, dim, level) for y, dim in results)


@functools.cache
def _under_grad(function: Any) -> Any:
    def forward(*operands: Any) -> tuple[Any, ...]:
        level = layers.current_level()
        values = [_F._unwrap_for_grad(x, level) if isinstance(x, Tensor) else x for x in operands]
        with torch.enable_grad(), torch.autograd.forward_ad._set_fwd_grad_enabled(True):
            results = layers.one_level_down(apply_flat, function, *values)
        return tuple(y if y is None else _F._wrap_for_grad(y, level) for y in results)

    given = {name: getattr(function, name) for name in ("setup_context", "backward", "jvp")}
    methods = {name: staticmethod(f) for name, f in {"forward": forward, **given}.items()}
    return type(function.__name__, (torch.autograd.function._SingleLevelFunction,), methods)
