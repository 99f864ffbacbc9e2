"""Arithmetic on the zero tangents of constants, of which forward mode does much.

PyTorch's kernels ask the meta device for the result's shape and dtype. That runs long Python
decompositions, and takes a quarter of the time of a small Hessian.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import dispatcher, zero_tensors
from batchrules._torch.dispatcher import Kernel, OpOverload
from batchrules.core import promotion
from batchrules.core.signature import Signature, signature

FAMILY = "tangents"

# None leaves the call to PyTorch.
_Method = Callable[..., Tensor | None]

_overrides: list[dispatcher.Override] = []


def serve(is_wanted: bool) -> None:
    while _overrides and not is_wanted:
        _overrides.pop().remove()
    if is_wanted and not _overrides:
        aten = torch.ops.aten
        methods = {aten.add: _add, aten.sub: _sub, aten.mul: _zeros, aten.div: _div}
        with dispatcher.overriding():
            for packet, method in methods.items():
                kernel = functools.partial(_kernel, packet.Tensor, method)
                _overrides.append(dispatcher.Override(packet.Tensor, zero_tensors.KEY, kernel))


def _kernel(op: OpOverload, method: _Method, previous: Kernel) -> Kernel:
    sig = signature(op)

    def kernel(keyset: Any, /, a: Any, b: Any, **kwargs: Any) -> Any:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            a, b = _as_tensors(sig, [a, b])
        result = method(a, b, **kwargs) if _are_usual(a, b, **kwargs) else None
        return previous(keyset, a, b, **kwargs) if result is None else result

    return kernel


def _as_tensors(sig: Signature, given: list[Any]) -> list[Tensor]:
    """The zero tangent of a Python number reaches Python as the number 0."""
    tensors, _ = promotion.numbers_as_tensors(sig, given, {})
    if any(map(zero_tensors.is_zero, tensors)):
        return tensors
    if not any(isinstance(item, Tensor) for item in given):  # Only the zero promotes as a number.
        given = [item if item == 0 else x for item, x in zip(given, tensors, strict=True)]
        tensors, _ = promotion.numbers_as_tensors(sig, given, {})
    return [
        zero_tensors.new((), dtype=x.dtype, device=x.device) if x is not item and item == 0 else x
        for item, x in zip(given, tensors, strict=True)
    ]


def _are_usual(a: Tensor, b: Tensor, alpha: Any = 1) -> bool:
    return (
        all(zero_tensors.is_plain(x) and x.is_floating_point() for x in (a, b))
        and a.device == b.device
        and type(alpha) in (int, float)
    )


def _zeros(a: Tensor, b: Tensor) -> Tensor:
    shape = zero_tensors.common_shape(a.shape, b.shape)
    return zero_tensors.new(shape, dtype=torch.result_type(a, b), device=a.device)


def _div(a: Tensor, b: Tensor) -> Tensor | None:
    return None if zero_tensors.is_zero(b) else _zeros(a, b)


def _add(a: Tensor, b: Tensor, alpha: float = 1) -> Tensor:
    zeros, is_first = _zeros(a, b), not zero_tensors.is_zero(a)
    if not is_first and zero_tensors.is_zero(b):
        return zeros
    result = (a if is_first else b).expand(zeros.shape).to(zeros.dtype, copy=True)
    return result if is_first or alpha == 1 else result * alpha


def _sub(a: Tensor, b: Tensor, alpha: float = 1) -> Tensor:
    return _add(a, b, -alpha)
