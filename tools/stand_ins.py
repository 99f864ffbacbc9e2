"""Running CUDA-only ops on the CPU, to check a rule's batching logic without a GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from batchrules.authoring import OpOverload


@contextlib.contextmanager
def stand_ins(key: str = "CPU", **kernels: Callable[..., Any]) -> Iterator[None]:
    """Give the named aten ops these kernels, for the length of the block."""
    library = torch.library.Library("aten", "IMPL")
    try:
        for name, kernel in kernels.items():
            library.impl(name, kernel, key)
        yield
    finally:
        library._destroy()


def demand(condition: object, what: str) -> None:
    """Raise where the real kernel would, or would read the wrong memory."""
    if not condition:
        raise RuntimeError(f"the kernel needs {what}")


def needs_a_gpu(op: OpOverload) -> bool:
    """Whether nothing serves this aten op for ordinary tensors on the CPU."""
    name = op.name()
    return (
        name in _operators()
        and not torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU")
        and not torch._C._dispatch_has_kernel_for_dispatch_key(name, "SparseCPU")
        and not torch._C._dispatch_has_kernel_for_dispatch_key(name, "SparseCsrCPU")
    )


@functools.cache
def _operators() -> set[str]:
    """Some of ``torch.ops.aten`` is TorchScript's, and unknown to the dispatcher."""
    return {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}
