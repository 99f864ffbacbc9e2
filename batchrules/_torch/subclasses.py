"""Tensor subclasses whose storage has a size but no memory, until it is given some."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from batchrules._torch import dispatcher, layers

_C: Any = torch._C
_T = TypeVar("_T", bound=Tensor)

NO_TORCH_FUNCTION = _C._disabled_torch_function_impl


def hollow(
    cls: type[_T],
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> _T:
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)


def as_instance(cls: type[_T], tensor: Tensor) -> _T:
    """On the same storage, and outside autograd."""
    return Tensor._make_subclass(cls, tensor)


def storage_of(tensor: Tensor) -> UntypedStorage:
    """One object for all the views of a tensor, which keeps its attributes while any lives."""
    return _C.TensorBase.untyped_storage(tensor)


def fill(storage: UntypedStorage, values: Tensor) -> None:
    """Hand over the memory of a new, contiguous tensor. Every view of the storage then has it."""
    if values.storage_offset() or storage_of(values).nbytes() != storage.nbytes():
        values = values.clone()
    storage._swap_data_ptr_(storage_of(values))  # type: ignore[attr-defined]


def as_if_plain() -> contextlib.AbstractContextManager[Any]:
    """Ops skip ``__torch_dispatch__``. One that reads a hollow storage here would crash."""
    return _C._DisableTorchDispatch()


@contextlib.contextmanager
def as_in_a_kernel() -> Iterator[None]:
    """No transform, autograd or autocast sees the ops, as in ``__torch_dispatch__``."""
    with _C._DisableFuncTorch(), _C._AutoDispatchBelowADInplaceOrView(), layers.without_autocast():
        yield


@functools.cache
def before_sharing_storage(callback: Callable[[Tensor], None]) -> dispatcher.Override:
    """From now on, call back with each side of ``a.data = b`` if either is of a subclass.

    That assignment passes a storage on, and asks neither ``__torch_dispatch__`` nor
    ``__torch_function__``. It only checks the two types, with the op that is covered here.
    """

    def make_kernel(previous: dispatcher.Kernel) -> dispatcher.Kernel:
        def kernel(keyset: Any, /, *tensors: Tensor) -> Any:
            for tensor in tensors:
                callback(tensor)
            return previous(keyset, *tensors)

        return kernel

    check = torch.ops.aten._has_compatible_shallow_copy_type.default
    return dispatcher.Override(check, "PythonTLSSnapshot", make_kernel)


def rounds_float32_products(device: torch.device) -> bool:
    """Whether the user lets a float32 ``matmul`` work in TF32 or bfloat16."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("none", "ieee")
