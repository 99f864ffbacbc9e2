"""Telling from the kernels that a rule called whether it is a loop in disguise, or copies."""

from __future__ import annotations

import collections
from typing import Any

from batchrules.core.signature import signature
from batchrules.diagnosis.calls import Call, KernelCall, Region

_COPIES = {
    "_reshape_copy",
    "_to_copy",
    "cat",
    "clone",
    "contiguous",
    "copy_",
    "expand_copy",
    "flatten",
    "repeat",
    "repeat_interleave",
    "reshape",
    "stack",
    "tile",
}
# A copy below this share of what the rule allocates, such as a bias's, is not worth a mention.
_NOTABLE_SHARE = 0.1


def loops_over_slices(call: Call) -> bool:
    """Whether one kernel was called again and again, on each slice of one tensor."""
    size = call.batch_size
    calls: collections.Counter[Any] = collections.Counter()
    pieces: dict[Any, list[Region]] = collections.defaultdict(list)
    for kernel in filter(_computes, call.kernels_of_rule()):
        calls[kernel.op] += 1
        for region in kernel.inputs:
            pieces[kernel.op, region.storage].append(region)
    return size > 1 and any(
        calls[op] >= size and _are_slices(call, parts) for (op, _), parts in pieces.items()
    )


def copies_shared_operand(call: Call) -> bool:
    """Whether a shared operand was copied once per slice, other than to become the result."""
    shared = {x.region.storage: x.region.numel for x in call.operands if x.step is None}
    results = {region.storage for region in call.results}
    kernels = list(call.kernels_of_rule())
    wasted = 0
    for kernel in (k for k in kernels if k.op.overloadpacket.__name__ in _COPIES):
        sources = [x for x in kernel.inputs if x.storage in shared]
        for copy in kernel.outputs if sources else ():
            if copy.storage in shared or copy.storage in results:
                continue
            numel = shared[sources[0].storage]
            # A concatenation may owe its size to a batched part.
            read = copy.numel if len(kernel.inputs) == 1 else sum(x.numel for x in sources)
            if read >= call.batch_size * numel:
                wasted += copy.storage_bytes
            elif copy.numel == numel:
                shared[copy.storage] = numel
    return call.batch_size > 1 and wasted > _NOTABLE_SHARE * sum(k.bytes for k in kernels)


def _computes(kernel: KernelCall) -> bool:
    """False for a view."""
    return bool(kernel.allocated or signature(kernel.op).written or not kernel.outputs)


def _are_slices(call: Call, parts: list[Region]) -> bool:
    """Whether these parts of one storage are the slices, rather than, say, the time steps."""
    size = call.batch_size
    operands = [x for x in call.operands if x.region.storage == parts[0].storage]
    if not operands:  # An intermediate, whose layout is unknown.
        too_small = (part for part in parts if all(length % size for length in part.shape))
        return len({part.offset for part in too_small}) == size
    return any(
        {part.offset for part in parts if part.numel * size <= whole.numel}
        >= {whole.offset + index * step for index in range(size)}
        for whole, step in operands
        if step
    )
