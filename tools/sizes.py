"""Reaching, on small tensors, the rules that leave those to PyTorch."""

import contextlib

from batchrules.core.conditions import every_size


@contextlib.contextmanager
def sizes_ignored(are_ignored=True):
    before, every_size.state.value = every_size.state.value, are_ignored
    try:
        yield
    finally:
        every_size.state.value = before


def goes_by_size(entry):
    rows = entry.when.rows if entry.when else ()
    return any(check.number is every_size for row in rows for check in row)
