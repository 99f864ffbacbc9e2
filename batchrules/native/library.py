"""Finding the built kernels that suit this CPU, and calling them."""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import custom_ops
from batchrules.native import recipe

SWITCH = "BATCHRULES_NATIVE"
# For builds that live outside the package, such as one with sanitizers.
DIRECTORY = "BATCHRULES_NATIVE_DIR"

_LANES = {"avx512": 16, "avx2": 8}

Argument = Tensor | list[Tensor] | tuple[int, ...] | float


class Unavailable(RuntimeError):
    """Why there are no kernels to call."""


class Library:
    """One build of the kernels."""

    def __init__(self, instruction_set: str, directory: Path) -> None:
        self.instruction_set = instruction_set
        path = directory / f"{instruction_set}.abi3.so"
        if not path.exists():
            raise Unavailable("the C++ kernels were not built")
        try:
            self._functions = ctypes.CDLL(str(path))
            self._functions.source_digest.restype = ctypes.c_uint64
            self._thread_pool = custom_ops.thread_pool()
        except (OSError, AttributeError) as error:
            raise Unavailable(f"the C++ kernels do not load: {error}") from error
        if self._functions.source_digest() != recipe.source_digest():
            raise Unavailable("the C++ kernels were built from other sources; install again")
        self.is_on_amd = bool(self._functions.is_on_amd())

    def call(self, name: str, *args: Argument) -> None:
        """Run a kernel, which trusts that ``args`` fit each other."""
        kernel = getattr(self._functions, f"batchrules_{name}")
        if kernel(self._thread_pool, *map(_to_c, args)):
            raise RuntimeError(f"PyTorch's thread pool failed to run {name}")


def directory() -> Path:
    return Path(os.environ.get(DIRECTORY) or recipe.DIRECTORY)


def instruction_sets() -> list[str]:
    """Those that this CPU runs, the fastest first: from the one that ATen chose, downwards."""
    names = list(recipe.INSTRUCTION_SETS)
    chosen = torch.backends.cpu.get_cpu_capability().lower()
    return names[names.index(chosen) :] if chosen in names else ["baseline"]


def is_switched_off() -> bool:
    return os.environ.get(SWITCH, "").lower() in ("0", "false", "off", "no")


@functools.cache
def best() -> Library | Unavailable:
    if is_switched_off():
        return Unavailable(f"{SWITCH} turns the C++ kernels off")
    problems = []
    for name in instruction_sets():
        try:
            return Library(name, directory())
        except Unavailable as problem:
            problems.append(problem)
    return problems[-1]


class _Choice(threading.local):
    library: Library | Unavailable | None = None


_choice = _Choice()


def current() -> Library | Unavailable:
    return _choice.library or best()


def call(name: str, *args: Argument) -> None:
    """Run a kernel of the build in use."""
    kernels = current()
    if isinstance(kernels, Unavailable):
        raise RuntimeError(f"cannot run batchrules::{name}: {kernels}")
    kernels.call(name, *args)


@contextlib.contextmanager
def using(library: Library | Unavailable) -> Iterator[None]:
    """Make this thread use another build, or none."""
    before, _choice.library = _choice.library, library
    try:
        yield
    finally:
        _choice.library = before


def disabled() -> contextlib.AbstractContextManager[None]:
    """Leave this thread's calls to the Python rules."""
    return using(Unavailable("the C++ kernels are off in this thread"))


def lanes() -> int:
    """The floats in a vector of the build in use, for choices that were measured by it. Else 0."""
    library = current()
    return _LANES.get(library.instruction_set, 0) if isinstance(library, Library) else 0


def status() -> str:
    """One line that says what computes distances and samples under vmap."""
    library = current()
    if isinstance(library, Library):
        return f"C++ ({library.instruction_set})"
    return f"Python rules ({library})"


def _to_c(arg: Argument) -> Any:
    """The layout of a tensor is that of ``Tensor`` in ``cpp/call.h``."""
    if isinstance(arg, Tensor):
        arg = (arg.data_ptr(), arg.element_size(), arg.dim(), *arg.shape, *arg.stride())
    if isinstance(arg, tuple):
        return array.array("q", arg).tobytes()  # Several times faster than an array of ctypes.
    if isinstance(arg, list):
        return (ctypes.c_char_p * len(arg))(*map(_to_c, arg))
    return ctypes.c_double(arg) if isinstance(arg, float) else ctypes.c_int64(arg)
