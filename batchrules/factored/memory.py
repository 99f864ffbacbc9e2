"""The storage that a factored tensor and its views share. It holds factors, or else the entries.

Once it holds the entries, the tensors are ordinary in all but their class. So no write is lost:
it either replaces the factors that all the views read, or goes to the memory that they all have.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from batchrules._torch import interception, subclasses
from batchrules.factored.form import Stored
from batchrules.factored.terms import Unfit
from batchrules.factored.view import View

# Making a part dense costs at least as much as this many entries.
_FIXED_COST = 2**17
_ATTRIBUTE = "_batchrules_factors"
_lock = threading.RLock()


@dataclass
class _Content:
    stored: Stored
    dtype: torch.dtype
    # What the parts that were made dense for one op have cost, in entries.
    spent: int = 0


def hold(tensor: Tensor, stored: Stored) -> None:
    """From now on, these factors are the content of the tensor's hollow storage."""
    vars(subclasses.storage_of(tensor))[_ATTRIBUTE] = _Content(stored, tensor.dtype)


def view_of(tensor: Tensor) -> View | None:
    """None if the storage holds the entries."""
    content = _content(tensor)
    if content is None:
        return None
    offset = int(tensor.storage_offset())
    return View(content.stored, tuple(tensor.shape), tensor.stride(), offset, tensor.dtype)


def is_hollow(tensor: Tensor) -> bool:
    return _content(tensor) is not None


def make_dense(tensor: Tensor, cause: str) -> None:
    """Give the tensor and all of its views their entries, for good."""
    with _lock:
        content, storage = _content(tensor), subclasses.storage_of(tensor)
        if content is not None:
            with subclasses.as_in_a_kernel(), _reported(cause, storage.nbytes()):
                subclasses.fill(storage, content.stored.dense(content.dtype))
            del vars(storage)[_ATTRIBUTE]


def readable(tensor: Tensor, cause: str) -> Tensor:
    """The entries, for reading only: a copy of a small part, or else the tensor, made dense.

    One sample of a large batch should not cost the memory of all. Once such copies add up to the
    whole, more are likely to follow.
    """
    content, view = _content(tensor), view_of(tensor)
    if content is not None and view is not None:
        size = tensor.numel()
        if not size:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        content.spent += max(size, _FIXED_COST)
        if 2 * size <= content.stored.size >= content.spent:
            reported = _reported(cause, size * tensor.element_size())
            with contextlib.suppress(Unfit), subclasses.as_in_a_kernel(), reported:
                return view.dense()
        make_dense(tensor, cause)
    return tensor


def _content(tensor: Tensor) -> _Content | None:
    return vars(subclasses.storage_of(tensor)).get(_ATTRIBUTE)


@contextlib.contextmanager
def _reported(cause: str, size: int) -> Iterator[None]:
    start = time.perf_counter()
    yield
    report(cause, size, time.perf_counter() - start)


def report(cause: str, size: int, seconds: float) -> None:
    """Tell ``explain`` that so many bytes of entries were written out."""
    recorder = interception.state()
    if recorder is not None:
        recorder.see_dense(cause, size, seconds)
