"""What is noted of a call under vmap, and of the kernels that did its work. Holds no tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from batchrules._torch import layers
from batchrules._torch.dispatcher import OpOverload
from batchrules.core.registry import Entry
from batchrules.core.results import map_instances


class Region(NamedTuple):
    """Where a tensor's elements lie. A broadcast element counts once for each place it is in."""

    storage: StorageWeakRef
    storage_bytes: int
    offset: int
    shape: tuple[int, ...]
    numel: int


class Operand(NamedTuple):
    region: Region
    # From one slice to the next, in elements. None if all slices share the operand.
    step: int | None


class KernelCall(NamedTuple):
    """One op on plain tensors."""

    op: OpOverload
    seconds: float
    inputs: list[Region]
    outputs: list[Region]

    @property
    def allocated(self) -> list[Region]:
        given = {region.storage for region in self.inputs}
        return list({r.storage: r for r in self.outputs if r.storage not in given}.values())

    @property
    def bytes(self) -> int:
        return sum(region.storage_bytes for region in self.allocated)


@dataclass
class Call:
    """One op at one vmap, or one run of a rewrite."""

    op: OpOverload
    level: int | None = None
    batch_size: int = 0
    operands: list[Operand] = field(default_factory=list)
    results: list[Region] = field(default_factory=list)
    answered_by: Entry | None = None
    declined_by: Entry | None = None
    # What it raised, in a line; empty if its run was dropped instead.
    error: str | None = None
    kernels: list[KernelCall] = field(default_factory=list)
    inner: list[Call] = field(default_factory=list)
    # Whether autograd's older vmap made the call, slice by slice.
    is_older_loop: bool = False

    def kernels_of_rule(self) -> Iterator[KernelCall]:
        """The kernels that this op's rule called, through any outer vmaps."""
        return self._kernels_outside(self.level or 0)

    def _kernels_outside(self, level: int) -> Iterator[KernelCall]:
        yield from self.kernels
        for call in self.inner:
            if call.level is None or call.level < level:
                yield from call._kernels_outside(level)


def batched_call(op: OpOverload, tensors: Sequence[Tensor], level: int) -> Call | None:
    """The start of a record, if the vmap at ``level`` batches any of the tensors."""
    unwrapped = [layers.unwrap(tensor, level) for tensor in tensors]
    sizes = [value.size(dim) for value, dim in unwrapped if dim is not None]
    if not sizes:
        return None
    operands = [
        Operand(region, None if dim is None else value.stride(dim))
        for value, dim in unwrapped
        for region in regions(value)
    ]
    return Call(op, level, sizes[0], operands)


def tensors_in(nested: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_instances(Tensor, found.append, nested)
    return found


def regions(nested: Any) -> list[Region]:
    """Of the tensors that have memory of their own: not sparse ones, nor subclasses that wrap."""
    found = []
    for tensor in tensors_in(nested):
        plain = layers.plain(tensor)
        if layers.owns_dense_memory(plain):
            storage, shape = plain.untyped_storage(), plain.shape
            place = int(plain.storage_offset()), shape, shape.numel()
            found.append(Region(StorageWeakRef(storage), storage.nbytes(), *place))
    return found
