"""Finding the line to blame, past the frames of PyTorch and of this library."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

_MACHINERY = ("batchrules", "torch", "contextlib", "runpy")


class Place(NamedTuple):
    filename: str
    lineno: int


UNKNOWN = Place("<unknown>", 0)


def calling_lines() -> Iterator[Place]:
    """Innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if not _is_machinery(frame):
            yield Place(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back


def calling_line() -> Place:
    return next(calling_lines(), UNKNOWN)


def raising_line(error: BaseException) -> Place:
    for frame, lineno in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not _is_machinery(frame):
            return Place(frame.f_code.co_filename, lineno)
    return calling_line()


def _is_machinery(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _MACHINERY
