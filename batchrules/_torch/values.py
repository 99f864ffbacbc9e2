"""Reading the values that lie under every transform's wrapper."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import layers


def plain(tensor: Tensor) -> Tensor:
    """A copy without wrappers, and so with one more dim for each vmap that batches it."""
    # The copy applies what functionalization still owes, and drops conjugate and negative bits.
    *_, innermost = layers.peel(tensor.detach().clone())
    return innermost


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """The context to compute on unwrapped tensors in; elsewhere results get wrapped again."""
    return torch._C._DisableFuncTorch()


def of_all_slices(scalar: Tensor) -> list[Any]:
    """The Python value of a one-element tensor in each slice of every vmap that batches it.

    On a GPU this waits for the device.
    """
    slices = plain(scalar)
    with outside_transforms():
        flat = slices.flatten()
        if flat.numel():
            flat[0].item()  # A tracer sees this read and refuses it; it does not see tolist.
        return flat.tolist()


def require(condition: Tensor, message: str) -> None:
    """Raise RuntimeError unless every element holds, in every slice.

    This can be traced, and on a GPU it is a device-side assertion that does not wait.
    """
    slices = plain(condition)
    with outside_transforms():
        torch._assert_async(slices.all(), message)


def is_functionalized(wrapper: Tensor) -> bool:
    return torch._is_functional_tensor(wrapper)


def memory_of(tensor: Tensor) -> object:
    """One object for a tensor and all its views."""
    holder = _holder(tensor)
    is_dense = holder.layout == torch.strided and not holder.is_nested
    # Not the method, which a subclass may take as a request for its entries.
    return Tensor.untyped_storage(holder) if is_dense else holder


def write_count(tensor: Tensor) -> int | None:
    """A number that grows when the tensor or a view of it is written to, if one is kept."""
    holder = _holder(tensor)
    if is_functionalized(holder):
        return torch._functionalize_mutation_counter(holder)
    return None if holder.is_inference() else holder._version


def overwrite(target: Tensor, source: Tensor) -> None:
    """Write unseen by autograd, as a kernel updates running statistics.

    The same vmaps must batch both tensors. A ``grad`` would refuse ``copy_`` into what it captured.
    """
    if not layers.has_values(target) or is_functionalized(_holder(target)):
        target.copy_(source)
        return
    with outside_transforms():
        _batch_first(target).data.copy_(_batch_first(source).detach())


def _holder(tensor: Tensor) -> Tensor:
    """Under functionalization, it is a wrapper that knows which tensors are views of another."""
    for layer in layers.peel(tensor):
        if is_functionalized(layer):
            break
    return layer


def _batch_first(tensor: Tensor) -> Tensor:
    """The plain tensor, with the dims of the vmaps in front, outermost first."""
    *wrappers, plain = layers.peel(tensor)
    batched = [t for t in reversed(wrappers) if torch._C._functorch.is_batchedtensor(t)]
    for place, wrapper in enumerate(batched):
        plain = plain.movedim(place + torch._C._functorch.maybe_get_bdim(wrapper), place)
    return plain
