"""Ranks may hold their batches along different dims, so each rule sends one fixed layout."""

from typing import Any

import torch

from batchrules.authoring import Batched, Family, OpOverload, map_batched, operands_of
from batchrules.rules.collectives.names import functional

family = Family("collectives")

Operands = Batched | list[Batched]


@family.rule(*functional("all_reduce", "all_reduce_coalesced", "broadcast"), with_op=True)
def by_element(op: OpOverload, operands: Operands, *options: Any) -> Operands:
    return _send(op, operands, options, batch_dim=0)


@family.rule(
    *functional("all_gather_into_tensor", "all_gather_into_tensor_coalesced", "all_to_all_single"),
    *functional("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced"),
    with_op=True,
)
def by_row(op: OpOverload, operands: Operands, *options: Any) -> Operands:
    """These cut or join along dim 0, so the batch travels inside each row."""
    return _send(op, operands, options, batch_dim=1)


@family.rule(*functional("all_reduce_", "all_reduce_coalesced_", "broadcast_"), with_op=True)
def in_place(op: OpOverload, operands: Operands, *options: Any) -> None:
    wait = torch.ops._c10d_functional.wait_tensor
    results = op(map_batched(lambda x: x.contiguous().value, operands), *options)
    _write_back(operands, list(map(wait, results if isinstance(results, list) else [results])))


@family.rule("c10d::allreduce_", "c10d::broadcast_", with_op=True)
def in_place_with_handle(op: OpOverload, operands: list[Batched], *options: Any) -> Any:
    """``torch.distributed.all_reduce`` and ``broadcast``."""
    dense = [x.contiguous().value for x in operands]
    _, work = op(dense, *options)
    if work is not None:
        work.wait()
    _write_back(operands, dense)
    return operands, work


@family.rule(*functional("wait_tensor"), with_op=True, takes_empty_batch=True)
def wait_for_all_slices(op: OpOverload, x: Batched) -> Batched:
    return Batched(op(x.value), x.dim)


def _send(op: OpOverload, operands: Operands, options: tuple[Any, ...], batch_dim: int) -> Operands:
    def dense(x: Batched) -> Any:
        return (x.value if x.is_shared else x.move(batch_dim, ndim=batch_dim)).contiguous()

    results = op(map_batched(dense, operands), *options)
    if isinstance(operands, Batched):
        return Batched(results, batch_dim)
    pairs = zip(operands, results, strict=True)
    return [Batched(result, None if x.is_shared else batch_dim) for x, result in pairs]


def _write_back(operands: Operands, results: list[Any]) -> None:
    """As in eager, autograd does not see the write."""
    for x, result in zip(operands_of(operands), results, strict=True):
        (x.value if x.is_shared else x.move()).detach().copy_(result.detach())
