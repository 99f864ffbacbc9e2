"""From an OpInfo to per-sample calls, with slices that differ from one another."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils import _pytree as pytree

from batchrules.testing.checks import describe
from batchrules.testing.layouts import SLICES, dense_copy, written_by
from batchrules.testing.slices import distinct_slices
from tools import device
from tools.op_info.unbatchable import must_be_shared
from tools.rule_examples import Call
from tools.stand_ins import needs_a_gpu

# Random OpInfos reseed around each call, which would hide that they are random.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

# Eager trusts these ops' pivots, offsets and sorted sequences, and reads out of bounds for others.
# So their slices are fresh draws of the sample, not variations of it.
_TRUSTS_ITS_INPUT = (
    "_segment_reduce.offsets",
    "bucketize",
    "linalg.ldl_solve",
    "linalg.lu_solve",
    "lu_solve",
    "lu_unpack",
    "searchsorted",
)

# The ways to get a temporary for an in-place op to write to. Each treats a tangent differently.
TEMPORARIES: dict[str, Callable[[Tensor], Tensor]] = {
    "a clone": Tensor.clone,
    "a sum": lambda x: x + False,
    "a product": lambda x: x * True,
    "a selection": lambda x: torch.where(torch.tensor(True), x, x),
    "a view of a stack": lambda x: torch.stack([x, x])[1],
}


def name_of(op: OpInfo) -> str:
    return f"{op.name}.{op.variant_test_name}" if op.variant_test_name else op.name


def main_dtype(op: OpInfo) -> torch.dtype:
    """float64, or the most exact dtype that the op takes."""
    supported = op.supported_dtypes(device.name())
    preferred = (torch.float64, torch.complex128, torch.int64, *sorted(supported, key=str))
    return next(dtype for dtype in preferred if dtype in supported)


@functools.cache
def all_ops() -> dict[str, OpInfo]:
    """The OpInfos that run on the device and take a tensor to map over."""

    def qualifies(op: OpInfo) -> bool:
        if not op.supported_dtypes(device.name()) or op.name.startswith("jiterator"):
            return False
        if _lacks_kernel(op.name):
            return False
        first = itertools.islice(op.sample_inputs_func(op, device.name(), main_dtype(op), False), 3)
        return any(_as_call(op.op, sample).tensors for sample in first)

    with device.seeded(0):
        return {name_of(op): op for op in common_methods_invocations.op_db if qualifies(op)}


def _lacks_kernel(name: str) -> bool:
    """An OpInfo may list dtypes for the CPU although its op has a kernel only for CUDA."""
    packet = getattr(torch.ops.aten, name.removeprefix("torch."), None)
    op = getattr(packet, "default", None)
    return device.name() == "cpu" and op is not None and needs_a_gpu(op)


class Sample:
    """One per-sample call, as a function of the tensors that may be batched."""

    def __init__(
        self,
        name: str,
        title: str,
        call: Call,
        redraw: Callable[[int], Call] | None = None,
        batches_all: bool = False,
    ) -> None:
        self.name, self.title, self.call, self._redraw = name, title, call, redraw
        self.temporary = "a clone"
        self._is_free = [batches_all or not must_be_shared(name, call, t) for t in call.tensors]
        given = list(itertools.compress(call.tensors, self._is_free))
        self.tensors = [tensor.detach() for tensor in given]
        self.differentiable = [i for i, tensor in enumerate(given) if tensor.requires_grad]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        free = iter(tensors)
        pairs = zip(self.call.tensors, self._is_free, strict=True)
        result = self.call.on(*(next(free) if is_free else t.detach() for t, is_free in pairs))
        return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]

    def __str__(self) -> str:
        args, kwargs = pytree.tree_map(describe, (self.call.args, self.call.kwargs))
        shown = [*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
        return f"{self.title} ({', '.join(shown)})"

    @functools.cached_property
    def written(self) -> set[int]:
        return written_by(self, self.tensors)

    @functools.cached_property
    def is_random(self) -> bool:
        if self.name == "nn.functional.rrelu":  # It draws only for the negative elements.
            return self.call.kwargs.get("training", False)
        before = device.random_state()
        with contextlib.suppress(Exception):  # An error input.
            self(*map(dense_copy, self.tensors))
        return not torch.equal(before, device.random_state())

    @functools.cached_property
    def versions(self) -> list[list[Tensor]]:
        """For each tensor, its value in each slice."""
        if self._redraw is None:
            return distinct_slices(self, self.tensors, SLICES)
        draws = (self._redraw(seed).tensors for seed in range(SLICES))
        return [[tensor.detach() for tensor in column] for column in zip(*draws, strict=True)]


@functools.cache
def samples_of(name: str, dtype: torch.dtype, in_place: bool = False) -> list[Sample]:
    op = all_ops()[name]
    function = op.inplace_variant if in_place else op.op
    if name == "torch._scaled_mm":
        function = _scaled_mm

    def redraw(index: int, seed: int) -> Call:
        return _as_call(function, _draw(name, dtype, seed)[index])

    found = []
    for index, given in enumerate(_draw(name, dtype, 0)):
        call = _as_call(function, given)
        if call.tensors and not (in_place and given.broadcasts_input) and not _crashes(name, call):
            others = functools.partial(redraw, index) if name in _TRUSTS_ITS_INPUT else None
            found.append(Sample(name, f"sample {index}", call, others))
    return found


def _scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, **options: Any) -> Tensor:
    """The op has no kernel for the reference in float64, so there it is written out."""
    if a.dtype == torch.float64 and not options:
        return a @ b * scale_a * scale_b
    return torch._scaled_mm(a, b, scale_a, scale_b, **options)


def error_samples_of(name: str) -> list[Sample]:
    op = all_ops()[name]
    with _seeded(0):
        calls = [
            _as_call(op.op, error.sample_input) for error in op.error_inputs_func(op, device.name())
        ]
    return [
        Sample(name, f"error input {index}", call)
        for index, call in enumerate(calls)
        if call.tensors and _is_small(call) and "out" not in call.kwargs
    ]


@functools.cache
def _draw(name: str, dtype: torch.dtype, seed: int) -> list[SampleInput]:
    op = all_ops()[name]
    requires_grad = op.supports_autograd and dtype in op.supported_backward_dtypes(device.name())
    with _seeded(seed):
        drawn: Iterable[SampleInput] = op.sample_inputs_func(
            op, device.name(), dtype, requires_grad
        )
        return [sample for sample in drawn if _is_small(_as_call(op.op, sample))]


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """OpInfos draw from Python's and NumPy's generators as well as from torch's."""
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    random.seed(seed)
    numpy.random.seed(seed)
    try:
        with device.seeded(seed):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


def _is_small(call: Call) -> bool:
    """A few samples hold millions of elements, to test the limits of a kernel's indexing."""
    return all(tensor.numel() <= 100_000 for tensor in call.tensors)


def _as_call(function: Callable[..., Any], sample: SampleInput) -> Call:
    return Call(function, sample.input, *sample.args, **sample.kwargs)


def _crashes(name: str, call: Call) -> bool:
    """In eager mode, the backward of pdist on no rows ends the process."""
    return name == "nn.functional.pdist" and not len(call.tensors[0])
