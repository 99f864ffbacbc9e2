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
