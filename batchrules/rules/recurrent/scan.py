"""Running a cell over all the steps of a batch of sequences.

Autograd on the unrolled steps would form a weight gradient at every step, which for per-sample
gradients is most of the work. ``_Scan`` forms it once, from the gates' gradients at all steps.
Its two passes run below every transform, where an op costs least.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules import native
from batchrules.authoring import Batched, apply_flat, ask, peel, per_sample
from batchrules.rules.recurrent import unrolled
from batchrules.rules.recurrent.cells import Cell, Tensors, Weights
from batchrules.rules.recurrent.steps import Steps
from batchrules.rules.recurrent.unrolled import Plan

_WEIGHTS = len(Weights._fields)


def scan(cell: Cell, steps: Steps, weights: Weights, rows: Tensor, initial: Tensors) -> Tensors:
    """The state after every step."""
    if rows.is_complex() or not ask.allows_reverse_only_function():
        return unrolled.forward(Plan(cell, steps), weights, rows, initial)
    tensors = *weights, rows, *initial
    plan = Plan(cell, steps, keeps_trace=ask.records_grad(*tensors))
    return _apply(_Scan, plan, *tensors)[: cell.state_parts]


class _Scan(torch.autograd.Function):
    """``unrolled.forward``, on a plan, the weights, the input's rows and the initial state."""

    @staticmethod
    def forward(plan: Plan, *tensors: Any) -> Tensors:
        if _suits_kernels(plan, tensors):
            return _Scan.by_kernel(plan, *tensors)
        return unrolled.forward(plan, *_unpack(plan, tensors)[:3])

    @staticmethod
    def by_kernel(plan: Plan, *tensors: Any) -> Tensors:
        weights, rows, initial, _ = _unpack(plan, tensors)
        layer = _fused(plan, weights.w_hh, rows)
        if layer.projects(weights.w_ih):
            operands = rows, weights.w_ih, weights.b_ih, weights.b_hh
            return layer.forward_from_rows(*operands, initial, plan.keeps_trace)
        return layer.forward(weights.from_input(rows), weights.b_hh, initial, plan.keeps_trace)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.plan, *tensors = inputs
        ctx.save_for_backward(*tensors, *output)
        ctx.mark_non_differentiable(*output[ctx.plan.cell.state_parts :])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        plan, parts, saved = ctx.plan, ctx.plan.cell.state_parts, ctx.saved_tensors
        # Autocast may have narrowed some. This pass works in the dtype of the weights.
        dtype = saved[0].dtype
        weights, rows, initial, results = _unpack(plan, [_cast(t, dtype) for t in saved])
        states, trace = results[:parts], results[parts:]
        before = list(map(plan.steps.previous, initial, states))
        grads = [
            torch.zeros_like(state) if grad is None else _cast(grad, dtype)
            for grad, state in zip(given, states, strict=False)
        ]
        operands = *weights, rows, *before, *trace, *grads
        plan = dataclasses.replace(plan, wanted=ctx.needs_input_grad[1 : _WEIGHTS + 2])
        if not ask.allows_reverse_only_function():
            return None, *_retraced_gradients(plan, *operands)
        if (
            any(plan.wanted[:_WEIGHTS])
            and len(trace) == 1
            and ask.transforms() in (["Vmap"], ["Vmap", "Grad"])
            and native.recurrent.may_form_gradients(weights.w_ih)
        ):
            return None, *_apply(_ScanGradients, plan, *operands)
        return None, *_gradients(plan, *operands)

    @staticmethod
    def vmap(info: Any, in_dims: Any, plan: Plan, *tensors: Any) -> Any:
        return _batch(_Scan, plan, tensors, in_dims[1:], info.batch_size)


class _ScanBack(torch.autograd.Function):
    """``unrolled.backward``. Were it not a Function, ``grad`` would keep a graph of every step.

    Takes a plan, the weights, and for every step the input, the state before, the trace and the
    gradient of the state after.
    """

    @staticmethod
    def forward(plan: Plan, *tensors: Any) -> Sequence[Any]:
        weights, rows, before, rest = _unpack(plan, tensors)
        trace, grads = rest[: -len(before)], rest[-len(before) :]
        if len(trace) == 1:  # The C++ kernel's, or that of a cell with only one part.
            if _suits_kernels(plan, tensors):
                layer = _fused(plan, weights.w_hh, rows)
                from_input, from_hidden, *carried = layer.backward(before, trace[0], grads)
                return from_input, from_hidden, None, *carried
            trace = trace[0].split(before[-1].size(-1), -1)
        return unrolled.backward(plan, weights, before, trace, grads)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.plan, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return _replayed(_retraced_backward, ctx, grads)

    @staticmethod
    def vmap(info: Any, in_dims: Any, plan: Plan, *tensors: Any) -> Any:
        # In a Jacobian only the gradients are batched, and all slices share the slopes.
        is_jacobian = all(dim is None for dim in in_dims[1 : -plan.cell.state_parts])
        return _batch(_ScanBack, plan, tensors, in_dims[1:], info.batch_size, is_jacobian)


class _ScanGradients(torch.autograd.Function):
    """``_gradients``, for a vmap to make one kernel of. It takes what ``_ScanBack`` does."""

    setup_context = staticmethod(_ScanBack.setup_context)

    @staticmethod
    def forward(plan: Plan, *tensors: Any) -> Sequence[Any]:
        return _gradients(plan, *tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return _replayed(_retraced_gradients, ctx, grads)

    @staticmethod
    def vmap(info: Any, in_dims: Any, plan: Plan, *tensors: Any) -> Any:
        operands = _operands(tensors, in_dims[1:], info.batch_size)
        if _suits_kernels(plan, tensors):
            are_shared = all(dim is None for dim in in_dims[1 : _WEIGHTS + 1])
            w_ih, w_hh = tensors[:2] if are_shared else (x.expand() for x in operands[:2])
            rows, *rest = (x.expand() for x in operands[_WEIGHTS:])
            layer, parts = _fused(plan, w_hh, rows), plan.cell.state_parts
            if layer.has_gradients():
                wanted = *plan.wanted[:4], plan.wanted[-1]
                found = layer.gradients(
                    wanted, w_ih, rows, rest[:parts], rest[parts], rest[-parts:]
                )
                return _batches_first((*found[:4], None, *found[4:]))
        return _values_and_dims(per_sample(_gradients, plan, *operands))


def _gradients(plan: Plan, *tensors: Any) -> Sequence[Any]:
    """The wanted ones of the weights and the input's rows, then those of the initial state."""
    return _from_gates(plan, tensors, *_apply(_ScanBack, plan, *tensors))


def _retraced_gradients(plan: Plan, *tensors: Any) -> Sequence[Any]:
    return _from_gates(plan, tensors, *_retraced_backward(plan, *tensors))


def _from_gates(
    plan: Plan, tensors: Any, from_input: Tensor, from_hidden: Any, projected: Any, *of_initial: Any
) -> Sequence[Any]:
    weights, rows, before, _ = _unpack(plan, tensors)
    from_hidden = from_input if from_hidden is None else from_hidden
    formulas = (
        lambda: from_input.mT @ rows,
        lambda: from_hidden.mT @ before[0],
        lambda: from_input.sum(-2),
        lambda: from_hidden.sum(-2),
        lambda: projected.mT @ plan.cell.apply(weights, rows, before).state[0],
        lambda: from_input @ weights.w_ih,
    )
    needed = zip(formulas, plan.wanted, strict=True)
    return *(formula() if need else None for formula, need in needed), *of_initial


def _replayed(function: Any, ctx: Any, grads: Sequence[Tensor | None]) -> Any:
    """The backward of a Function that saved its operands, from a ``function`` that equals it."""
    # ``vjp`` fails on the wrapper of a transform that has ended. Any op takes that off.
    saved = [t if t is None else t.view_as(t) for t in ctx.saved_tensors]
    places = range(len(saved))

    def replay(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        return _by_place(function(ctx.plan, *map(tensors.get, places)))

    (found,) = torch.func.vjp(replay, _by_place(saved))[1](_by_place(grads))
    return None, *map(found.get, places)


def _suits_kernels(plan: Plan, tensors: Sequence[Any]) -> bool:
    weights, given = Weights(*tensors[:_WEIGHTS]), (t for t in tensors if t is not None)
    steps = len(plan.steps.sizes)
    return weights.projection is None and native.recurrent.serves(steps, weights.w_hh, *given)


def _fused(plan: Plan, w_hh: Tensor, rows: Tensor) -> native.recurrent.Layer:
    return native.recurrent.Layer(plan.cell.name, plan.steps.sizes, w_hh, rows.shape[:-2])


def _retraced_backward(plan: Plan, *tensors: Any) -> Sequence[Any]:
    """``_ScanBack`` in ops that have derivatives. The saved trace has none, so it is made anew."""
    weights, rows, before, rest = _unpack(plan, tensors)
    trace = plan.cell.apply(weights, rows, before).trace
    return unrolled.backward(plan, weights, before, trace, rest[-len(before) :])


def _apply(function: Any, plan: Plan, *tensors: Any) -> Any:
    """Under ``grad``, ``apply`` lets the outer levels record even in a ``no_grad`` block."""
    if not torch.is_grad_enabled():
        tensors = tuple(t.detach() if _is_tracked(t) else t for t in tensors)
    return apply_flat(function, plan, *tensors)


def _is_tracked(tensor: Tensor | None) -> bool:
    """Never the cotangents of ``is_grads_batched=True``, which cannot be detached."""
    return tensor is not None and any(layer.requires_grad for layer in peel(tensor))


def _batch(
    function: Any, plan: Plan, tensors: Any, dims: Any, batch_size: int, op_by_op: bool = False
) -> Any:
    """With shared weights the batch is more sequences. Otherwise it is more models."""
    operands = _operands(tensors, dims, batch_size)
    shares_weights = all(dim is None for dim in dims[:_WEIGHTS])
    if shares_weights and tensors[0].dim() == 2 and _suits_kernels(plan, tensors):
        # Nothing further out records, and the kernels take each slice's sequences where they lie.
        slices = (x.expand() for x in operands[_WEIGHTS:])
        run = _Scan.by_kernel if function is _Scan else function.forward
        return _batches_first(run(plan, *tensors[:_WEIGHTS], *slices))
    if op_by_op or not batch_size:
        plain = _Scan.forward if function is _Scan else _retraced_backward
        results = per_sample(plain, plan, *operands)
    elif shares_weights:
        plan = dataclasses.replace(plan, steps=plan.steps.times(batch_size))
        merged = (x.merge(-2, inner=True) for x in operands[_WEIGHTS:])
        results = apply_flat(function, plan, *tensors[:_WEIGHTS], *merged)
        results = [
            y if y is None else Batched.split(y, -2, batch_size, inner=True) for y in results
        ]
    else:
        results = apply_flat(function, plan, *(x and x.expand() for x in operands))
        results = [y if y is None else Batched(y) for y in results]
    return _values_and_dims(results)


def _operands(tensors: Any, dims: Any, batch_size: int) -> list[Any]:
    return [
        None if tensor is None else Batched(tensor, dim, batch_size)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]


def _values_and_dims(results: Sequence[Batched | None]) -> Any:
    return tuple(y and y.value for y in results), tuple(y and y.dim for y in results)


def _batches_first(results: Sequence[Tensor | None]) -> Any:
    return results, tuple(y if y is None else 0 for y in results)


def _unpack(plan: Plan, tensors: Sequence[Any]) -> tuple[Weights, Tensor, Tensors, Tensors]:
    """The weights, the input's rows, a state, and the rest."""
    rows, *rest = tensors[_WEIGHTS:]
    parts = plan.cell.state_parts
    return Weights(*tensors[:_WEIGHTS]), rows, rest[:parts], rest[parts:]


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _by_place(tensors: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {place: tensor for place, tensor in enumerate(tensors) if tensor is not None}
