"""Watching which rules a piece of code reaches."""

import contextlib
from unittest import mock

from batchrules.core import kernels


@contextlib.contextmanager
def served(*ops):
    """Collect the entries that answer or refuse a call; only those of ``ops``, if given."""
    seen = set()

    def watch(entry, /, *args, **kwargs):
        result = None
        try:
            result = entry.function(*args, **kwargs)
            return result
        finally:
            if result is not NotImplemented and (not ops or entry.op in ops):
                seen.add(entry)

    with mock.patch.object(kernels, "watcher", watch):
        yield seen
