"""Letting a batched tensor say whether its slices are channels-last.

``is_contiguous`` is no op but a virtual method, which ``contiguous``, ``group_norm`` and many
backward formulas call before they dispatch anything. The classes of batched tensors override it
only to refuse the channels-last formats: the method that they inherit has the right answer. No
hook reaches it, so the one entry in each class's table of methods is pointed at the inherited
method. Where the table is not exactly as expected, nothing is touched and the refusal stays.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from typing import NamedTuple

from batchrules._torch.binary import address_of

# In mangled C++: the tensors of torch.func.vmap, and those of the older vmap.
_CLASSES = ("2at9functorch17BatchedTensorImpl", "2at17BatchedTensorImpl")
_REFUSING = "_ZNK{}24sym_is_contiguous_customEN3c1012MemoryFormatE"
_INHERITED = "_ZNK3c1010TensorImpl24sym_is_contiguous_customENS_12MemoryFormatE"
# Fewer entries than either table has, so the search never leaves it.
_SEARCHED = 16


class _Entry(NamedTuple):
    address: int
    refusing: int
    inherited: int


def answer_for_channels_last(answers: bool) -> None:
    """Make batched tensors answer, or refuse as PyTorch ships them."""
    for entry in _entries():
        _write(entry.address, entry.inherited if answers else entry.refusing)


@functools.cache
def _entries() -> list[_Entry]:
    if sys.platform != "linux":
        return []
    try:
        return [_find(name) for name in _CLASSES]
    except (OSError, ValueError):
        return []


def _find(name: str) -> _Entry:
    table, refusing = address_of(f"_ZTVN{name}E"), address_of(_REFUSING.format(name))
    methods = list((ctypes.c_void_p * _SEARCHED).from_address(table))
    address = table + methods.index(refusing) * ctypes.sizeof(ctypes.c_void_p)
    if not _is_read_only(address):
        raise ValueError("the page's protection could not be put back")
    return _Entry(address, refusing, address_of(_INHERITED))


def _is_read_only(address: int) -> bool:
    with open("/proc/self/maps", "rb") as mappings:
        for span, rights, *_ in map(bytes.split, mappings):
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end:
                return rights == b"r--p"
    return False


def _write(address: int, method: int) -> None:
    """One aligned word, so another thread sees either method, and both stay loaded."""
    entry = ctypes.c_void_p.from_address(address)
    if entry.value != method and _protect(address, mmap.PROT_READ | mmap.PROT_WRITE):
        entry.value = method
        _protect(address, mmap.PROT_READ)


def _protect(address: int, rights: int) -> bool:
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), rights) == 0
