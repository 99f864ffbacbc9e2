"""Flags that belong to a thread, and to the autograd threads that work for it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_C: Any = torch._C


def is_set(name: str) -> bool:
    return _C._is_key_in_tls(name)


@contextlib.contextmanager
def raised(name: str) -> Iterator[None]:
    if is_set(name):
        yield
        return
    _C._stash_obj_in_tls(name, True)
    try:
        yield
    finally:
        _C._remove_obj_from_tls(name)
