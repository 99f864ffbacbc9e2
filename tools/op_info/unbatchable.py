"""What cannot be batched by nature. Everything else in the database has to work."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tools.rule_examples import Call

SHAPE = "the results' shapes differ between slices"
SCALAR = "returns a Python scalar"
SPARSE = "makes a sparse tensor for each slice, or maps over a compressed one"
STORAGE = "addresses storage, which the slices share"


class Row(NamedTuple):
    reason: str
    # Without these the row is about the whole op. With them it is about some of a call's
    # tensors, and the op has to work as long as those are shared.
    argument: str | None = None
    is_argument: Callable[[Call, Tensor], bool] | None = None


def _is_second(call: Call, tensor: Tensor) -> bool:
    return tensor is not call.args[0]


UNBATCHABLE = {
    "tensor_split": Row(SHAPE, "the indices", _is_second),
    "allclose": Row(SCALAR),
    "equal": Row(SCALAR),
    "item": Row(SCALAR),
    "sparse.mm.reduce": Row(SPARSE),
    "sparse.sampled_addmm": Row(SPARSE),
    "to_sparse": Row(SPARSE),
    "as_strided": Row(STORAGE),
    "as_strided.partial_views": Row(STORAGE),
    "as_strided_copy": Row(STORAGE),
    "as_strided_scatter": Row(STORAGE),
    "resize_": Row(STORAGE),
    "resize_as_": Row(STORAGE),
}


def is_unbatchable(name: str) -> bool:
    return name in UNBATCHABLE and UNBATCHABLE[name].is_argument is None


def must_be_shared(name: str, call: Call, tensor: Tensor) -> bool:
    row = UNBATCHABLE.get(name)
    return row is not None and row.is_argument is not None and row.is_argument(call, tensor)
