"""A C++ kernel as a custom op that batches, traces and differentiates like one of ATen's.

Each op is an ATen op with any number of leading dims. All its tensors have equally many, and a
leading dim of size 1 broadcasts. So an operand is shared without a copy, and one batch rule
serves every op.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap

from batchrules._torch import backwards, custom_ops, layers
from batchrules.native import library

Shape = tuple[int, ...]
Gradients = tuple[Tensor | None, ...]

_FLOATS = (torch.float32, torch.float64)
_OPS = torch.library.Library("batchrules", "FRAGMENT")


def serves(*tensors: Tensor, dtypes: Sequence[torch.dtype] = _FLOATS) -> bool:
    """Whether the kernels are there and take such tensors. Their shapes are checked later."""
    dtype = tensors[0].dtype
    return (
        dtype in dtypes
        and all(t.dtype == dtype and t.is_cpu and custom_ops.is_ordinary(t) for t in tensors)
        and not (layers.in_forward_mode() and "Jvp" in layers.derivatives(*tensors).values())
        and not torch.jit.is_tracing()
        and isinstance(library.current(), library.Library)
    )


def serves_directly(*tensors: Tensor, dtypes: Sequence[torch.dtype] = _FLOATS) -> bool:
    """The same for the kernels that are no ops, and so need that nothing records or traces them."""
    dtype = tensors[0].dtype
    return (
        dtype in dtypes
        and all(tensor.dtype == dtype for tensor in tensors)
        and custom_ops.are_bare(*tensors)
        and isinstance(library.current(), library.Library)
    )


class Op:
    """A subclass has a ``schema`` whose tensors come first, and methods of those arguments."""

    schema: str
    dtypes: Sequence[torch.dtype] = _FLOATS
    # Whether ``gradients`` takes the result, after the arguments.
    saves_result = False

    # The result's shape. It raises for all arguments that the kernel cannot take safely.
    shape: Callable[..., Shape]
    # The same result from ATen's ops.
    reference: Callable[..., Tensor]

    def __init__(self) -> None:
        self.name = _OPS.define(self.schema)
        self.overload = getattr(torch.ops.batchrules, self.name).default
        custom_ops.register_cpu(_OPS, self.overload, self._compute)
        custom_ops.register_backward(_OPS, self.overload, self.gradients, self.saves_result)
        torch.library.register_fake(self.overload, self._allocate, lib=_OPS)
        custom_ops.register_leading_dims(_OPS, self.overload)

    def __call__(self, *args: Any) -> Tensor:
        # A backward pass can get here in forward mode, or with a cotangent of another type.
        is_served = serves(*_tensors(args), dtypes=self.dtypes)
        return self.overload(*args) if is_served else self.reference(*args)

    def kernel_arguments(self, out: Tensor, *args: Any) -> Sequence[Any]:
        return out, *args

    def gradients(self, wanted: Sequence[bool], cotangent: Tensor, *args: Any) -> Gradients:
        """The gradient of each argument that is ``wanted``; by default, the reference's."""
        with library.disabled():
            return backwards.gradients(self.reference, args, cotangent, wanted)

    def require(self, condition: bool, expected: str, *tensors: Tensor) -> None:
        if not condition:
            got = ", ".join(f"{t.dtype}{list(t.shape)}".removeprefix("torch.") for t in tensors)
            raise RuntimeError(f"{self.name} expects {expected}, but got {got}")

    def leading(self, *operands: tuple[Tensor, int]) -> Shape:
        """What the leading dims broadcast to. Each tensor comes with the rank of its slices."""
        tensors = [tensor for tensor, _ in operands]
        counts = {tensor.dim() - ndim for tensor, ndim in operands}
        self.require(len(counts) == 1 and min(counts) >= 0, "tensors of other ranks", *tensors)
        shape = []
        for dim in range(min(counts)):
            sizes = [size for tensor in tensors if (size := tensor.size(dim)) != 1] or [1]
            fit = all(size == sizes[0] for size in sizes)
            self.require(fit, "batch dims that broadcast", *tensors)
            shape.append(sizes[0])
        return tuple(shape)

    def _allocate(self, *args: Any) -> Tensor:
        first, *_ = tensors = _tensors(args)
        fit = all(t.dtype == first.dtype and t.device == first.device for t in tensors)
        if not (fit and first.dtype in self.dtypes):
            names = (str(dtype).replace("torch.", "all ") for dtype in self.dtypes)
            self.require(False, " or ".join(names), *tensors)
        return first.new_empty(self.shape(*args))

    def _compute(self, *args: Any) -> Tensor:
        out = self._allocate(*args)
        if not all(tensor.numel() for tensor in _tensors(args)) or not out.numel():
            return out.zero_()
        library.call(self.name, *self.kernel_arguments(out, *args))
        return out


def over_slices(function: Callable[..., Tensor], ndim: int, *tensors: Tensor) -> Tensor:
    """Map ``function`` over ``ndim`` leading dims that broadcast."""
    if ndim == 0:
        return function(*tensors)

    def inner(*slices: Tensor) -> Tensor:
        return over_slices(function, ndim - 1, *slices)

    dims = tuple(None if tensor.size(0) == 1 else 0 for tensor in tensors)
    operands = [tensor.squeeze(0) for tensor in tensors]
    return vmap(inner, dims)(*operands) if 0 in dims else inner(*operands)[None]


def dense_rows(x: Tensor) -> Tensor:
    """For the kernels that take any strides, except that a row's elements must be adjacent."""
    return x if x.stride(-1) == 1 else x.contiguous()


def batch_of(*tensors: Tensor) -> int:
    """The size that their first dims broadcast to."""
    sizes = {tensor.size(0) for tensor in tensors} - {1}
    if len(sizes) > 1:
        raise RuntimeError(f"expected batches that broadcast, but got sizes {sorted(sizes)}")
    return sizes.pop() if sizes else 1


def _tensors(args: Sequence[Any]) -> list[Tensor]:
    return [arg for arg in args if isinstance(arg, Tensor)]
