"""Tensor subclasses whose storage has a size but no memory, until it is given some."""

from __future__ import annotations

import contextlib
import ctypes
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
    swap = getattr(UntypedStorage, "_swap_data_ptr_", _swap_memory)
    swap(storage, storage_of(values))


def _swap_memory(empty: UntypedStorage, full: UntypedStorage) -> None:
    """``_swap_data_ptr_`` for torch 2.11, where nothing can give a hollow storage memory.

    After the two words that every counted object starts with, a ``c10::StorageImpl`` has its
    pointer, deleter, context, device, size, flags and allocator, a word each.
    """
    start = 2 * ctypes.sizeof(ctypes.c_size_t)
    first, second = ((ctypes.c_size_t * 7).from_address(s._cdata + start) for s in (empty, full))
    expected = 0, empty.nbytes(), full.data_ptr(), full.nbytes()
    if (first[0], first[4], second[0], second[4]) != expected:
        raise RuntimeError("factored gradients need torch 2.12 or newer on this platform")
    first[:], second[:] = [*second], [*first]


def as_if_plain() -> contextlib.AbstractContextManager[Any]:
    """Ops skip ``__torch_dispatch__``. One that reads a hollow storage here would crash."""
    return _C._DisableTorchDispatch()


@contextlib.contextmanager
def as_in_a_kernel() -> Iterator[None]:
    """No transform, autograd or autocast sees the ops, as in ``__torch_dispatch__``."""
    with _C._DisableFuncTorch(), _C._AutoDispatchBelowADInplaceOrView(), layers.without_autocast():
        yield


def intercept(op: dispatcher.OpOverload, function: Callable[..., Any]) -> dispatcher.Override:
    """See the calls on subclasses of a composite op, which ``__torch_dispatch__`` gets in parts.

    ``function`` takes the arguments, and returns the result or ``NotImplemented``.
    """

    def make_kernel(previous: dispatcher.Kernel) -> dispatcher.Kernel:
        def kernel(keyset: Any, /, *args: Any) -> Any:
            result = function(*args)
            return previous(keyset, *args) if result is NotImplemented else result

        return kernel

    with dispatcher.overriding():
        return dispatcher.Override(op, "PythonTLSSnapshot", make_kernel)


def rounds_float32_products(device: torch.device) -> bool:
    """Whether the user lets a float32 ``matmul`` work in TF32 or bfloat16."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("none", "ieee")
