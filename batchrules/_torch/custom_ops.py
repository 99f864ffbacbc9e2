"""What the library's own ops need to work under every transform."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from batchrules._torch import dispatcher, layers
from batchrules._torch.dispatcher import Kernel, OpOverload

_C: Any = torch._C
_ORDINARY = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_BARE_KEYS = layers.keyset("CPU", "ADInplaceOrView", "AutogradCPU", "AutocastCPU").raw_repr()
_DEFAULT_KEYS = layers.keyset("BackendSelect", "ADInplaceOrView").raw_repr()


def thread_pool() -> ctypes.c_void_p:
    """The address of ``torch_parallel_for``, which is part of libtorch's stable C interface."""
    return ctypes.cast(ctypes.CDLL(_C.__file__).torch_parallel_for, ctypes.c_void_p)


def is_ordinary(tensor: Tensor) -> bool:
    """False for sparse tensors and for subclasses, which know ATen's ops but not ours."""
    plain = layers.plain(tensor)
    return type(plain) in _ORDINARY and plain.layout == torch.strided


def are_bare(*tensors: Tensor) -> bool:
    """Whether these are just CPU memory, and no mode, tracer or autograd would see an op on it."""
    return (
        not _C._dispatch_tls_local_include_set().raw_repr() & ~_DEFAULT_KEYS
        and all(not _C._dispatch_keys(tensor).raw_repr() & ~_BARE_KEYS for tensor in tensors)
        and not (torch.is_grad_enabled() and _C._any_requires_grad(*tensors))
        and not (layers.is_autocast_on() or layers.in_forward_mode())
    )


# A rule under autocast runs in one, which autocasts the rule's own op.
is_in_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled


def register_cpu(library: torch.library.Library, op: OpOverload, kernel: Kernel) -> None:
    dispatcher.hide_from_dynamo(kernel)
    library.impl(op, kernel, "CPU")


def register_leading_dims(library: torch.library.Library, op: OpOverload) -> None:
    """The batch rule of an op whose tensors all take one more leading dim, which broadcasts.

    ``torch.library.register_vmap`` would walk pytrees, which costs more than a small call.
    """

    def kernel(*args: Any) -> Tensor:
        level = layers.current_level()
        assert level is not None
        values, dims = unwrap_all(args, level)
        with layers.without_batching():
            if all(dim is None for dim in dims):
                return op(*args)
            return layers.wrap(op(*map(_batch_first, values, dims)), 0, level)

    dispatcher.hide_from_dynamo(kernel)
    library.impl(op, kernel, dispatcher.RULE_KEY)


def unwrap_all(args: Sequence[Any], level: int) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
    """The values and the batch dims of arguments, of which some are tensors."""
    pairs = [layers.unwrap(x, level) if isinstance(x, Tensor) else (x, None) for x in args]
    values, dims = zip(*pairs, strict=True)
    return values, dims


def _batch_first(value: Any, dim: int | None) -> Any:
    if dim is None:
        return value.unsqueeze(0) if isinstance(value, Tensor) else value
    return value.movedim(dim, 0) if dim else value


def register_backward(
    library: torch.library.Library,
    op: OpOverload,
    gradients: Callable[..., tuple[Tensor | None, ...]],
    saves_result: bool,
) -> None:
    """Like ``torch.library.register_autograd``, which does not work under ``torch.func``.

    The op's tensors come first. ``gradients`` takes which arguments want one, the cotangent, the
    arguments, and the result if that is saved. It returns a gradient or None for each tensor.
    """
    count = sum(str(argument.type) == "Tensor" for argument in dispatcher.schema(op).arguments)

    def below_autograd(*args: Any) -> Tensor:
        with _C._AutoDispatchBelowAutograd():
            return op(*args)

    def forward(ctx: Any, *args: Any) -> Tensor:
        with torch.enable_grad():  # For the transforms further out.
            result = below_autograd(*args)
        ctx.options = args[count:]
        ctx.save_for_backward(*args[:count], *([result] if saves_result else []))
        return result

    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        args = (*saved[:count], *ctx.options, *saved[count:])
        found = gradients(ctx.needs_input_grad, cotangent, *args)
        return *found[:count], *[None] * len(ctx.options)

    # The name is what a tensor's grad_fn and the profiler show.
    name = op.overloadpacket.__name__.title().replace("_", "")
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.function._SingleLevelFunction,), methods)

    def kernel(*args: Any) -> Tensor:
        # In forward mode the function raises for a tangent, which would otherwise be dropped.
        if (torch.is_grad_enabled() and _C._any_requires_grad(*args)) or layers.in_forward_mode():
            with enable_single_level_autograd_function():
                return function.apply(*args)
        return below_autograd(*args)

    dispatcher.hide_from_dynamo(kernel)
    library.impl(op, kernel, "Autograd")
