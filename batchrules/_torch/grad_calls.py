"""Seeing the calls of ``torch.func.grad`` that this thread makes, without replacing it."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch._functorch import eager_transforms

from batchrules._torch import layers


class GradCall(NamedTuple):
    """``gradients`` has the structure of ``args[argnums]``."""

    func: Callable[..., Any]
    argnums: int | tuple[int, ...]
    has_aux: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    gradients: Any


@contextlib.contextmanager
def observed() -> Iterator[list[GradCall]]:
    """The calls that no other transform encloses. It stays empty if a profiler is at work."""
    code = inspect.unwrap(eager_transforms.grad_and_value_impl).__code__
    calls: list[GradCall] = []
    given: list[Any] = []

    def see(frame: FrameType, event: str, result: Any) -> None:
        if frame.f_code is not code or layers.transforms():
            return
        if event == "call":
            given[:] = (frame.f_locals[name] for name in GradCall._fields[:-1])
        elif event == "return" and result is not None:
            calls.append(GradCall._make([*given, result[0]]))

    is_free = sys.getprofile() is None
    try:
        if is_free:
            sys.setprofile(see)
        yield calls
    finally:
        if is_free:
            sys.setprofile(None)
