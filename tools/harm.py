"""What the checks for harm share: stock PyTorch to compare with, and what a layout allows."""

import contextlib
import itertools
import traceback
import warnings

import torch

import batchrules


@contextlib.contextmanager
def with_fallback():
    """vmap may loop, in silence."""
    functorch = torch._C._functorch
    was_enabled = functorch._is_vmap_fallback_enabled()
    functorch._set_vmap_fallback_enabled(True)
    functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        functorch._set_vmap_fallback_warning_enabled(True)
        functorch._set_vmap_fallback_enabled(was_enabled)


@contextlib.contextmanager
def stock():
    """PyTorch without the rules, and with its loop fallback."""
    batchrules.uninstall()
    try:
        with with_fallback(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        batchrules.install()


def joinable_dims(x):
    """The pairs of an outer and an inner dim that a ``view`` can make one."""
    dims = [dim for dim, size in enumerate(x.shape) if size > 1]
    return {
        (outer, inner)
        for outer, inner in itertools.permutations(dims, 2)
        if x.stride(outer) == x.size(inner) * x.stride(inner) != 0
    }


@contextlib.contextmanager
def tidy_after_errors():
    """PyTorch fails to print a tensor in some of its errors. The traceback then holds a guard,
    which would change this thread's dispatch keys whenever it is freed."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    try:
        yield
    except Exception as error:
        with torch._C._ForceDispatchKeyGuard(*keys):
            traceback.clear_frames(error.__traceback__)
        raise
