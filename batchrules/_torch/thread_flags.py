"""Flags and values that belong to a thread, and to the autograd threads that work for it."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch

from batchrules._torch.support import RELEASE

_C: Any = torch._C

# Raised inside ``batchrules.factored()``.
FACTORED = "batchrules.factored"

_REMOVES = RELEASE >= (2, 13)
# Otherwise, on losing a value, torch gives up a reference that it never took.
_TAKES_A_REFERENCE = RELEASE >= (2, 12)


def get(name: str) -> Any:
    """What ``put`` was last given under this name, or None."""
    return _C._get_obj_in_tls(name) if _C._is_key_in_tls(name) else None


def put(name: str, value: object) -> None:
    if not _TAKES_A_REFERENCE:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    if value is not None or not _REMOVES:
        _C._stash_obj_in_tls(name, value)
    elif _C._is_key_in_tls(name):
        _C._remove_obj_from_tls(name)


def is_set(name: str) -> bool:
    return get(name) is not None


@contextlib.contextmanager
def raised(name: str) -> Iterator[None]:
    if is_set(name):
        yield
        return
    put(name, True)
    try:
        yield
    finally:
        put(name, None)
