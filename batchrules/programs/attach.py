"""Giving results that are computed already the derivatives that the program wrote for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from batchrules._torch import autograd_graph, layers, wrappers
from batchrules.core.batched import Batched
from batchrules.programs.run import open_runs

Vmap = Callable[..., Callable[..., Any]]
Tensors = Sequence[Any]
# From the saved tensors and the incoming derivatives, given which outgoing ones are needed.
Formula = Callable[[Tensors, Tensors, Sequence[bool]], Tensors]


class Derivatives(NamedTuple):
    """``Attach`` takes ``input_count`` inputs, then the results, then any other tensors."""

    input_count: int
    result_count: int
    # The places among those tensors of what the formulas get as saved.
    saved: Sequence[int]
    backward: Formula
    jvp: Formula
    materializes: bool
    vmap: Vmap


def markers(*tensors: Tensor) -> list[Tensor]:
    """A ``vmap`` staticmethod is skipped where nothing is batched. A backward pass after that
    vmap would then apply the formula to the sum of the slices' gradients, and not to each."""
    return [
        run.marker(tensors[0].device)
        for run in open_runs()
        if run.is_open() and layers.records_grad(*(wrappers.under(x, run.level) for x in tensors))
    ]


class Attach(torch.autograd.Function):
    @staticmethod
    def forward(how: Derivatives, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in tensors[how.input_count :][: how.result_count])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        how, *tensors = inputs
        ctx.how, ctx.count = how, len(tensors)
        tensors[how.input_count : how.input_count + how.result_count] = output
        ctx.save_for_backward(*(tensors[place] for place in how.saved))
        ctx.save_for_forward(*(tensors[place] for place in how.saved))
        ctx.set_materialize_grads(how.materializes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        how = ctx.how
        found = how.backward(ctx.saved_tensors, grads, ctx.needs_input_grad[1:][: how.input_count])
        return None, *found, *[None] * (ctx.count - how.input_count)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, ...]:
        how = ctx.how
        with autograd_graph.forward_mode_enabled():
            saved = [_primal(x) for x in ctx.saved_tensors]
            return tuple(how.jvp(saved, tangents[1:][: how.input_count], [True] * how.result_count))

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], how: Derivatives, *tensors: Tensor) -> Any:
        operands = [
            Batched(*pair, info.batch_size) for pair in zip(tensors, in_dims[1:], strict=True)
        ]
        first, last = how.input_count, how.input_count + how.result_count
        operands[first:last] = [Batched(result.expand()) for result in operands[first:last]]
        mapped = _over_slices(how, operands, info.randomness)
        return Attach.apply(mapped, *(operand.value for operand in operands)), 0


def _primal(tensor: Tensor) -> Tensor:
    is_differentiable = tensor.is_floating_point() or tensor.is_complex()
    return forward_ad.unpack_dual(tensor).primal if is_differentiable else tensor


def _over_slices(how: Derivatives, operands: list[Batched], randomness: str) -> Derivatives:
    """The derivatives of the whole batch. They keep shapes, and no tensor."""
    size = operands[0].batch_size
    dims = [operand.dim for operand in operands]
    likes = [(x.shape, x.dtype, x.device) for x in operands]
    inputs, results = range(how.input_count), range(how.input_count, len(dims))[: how.result_count]

    def each(
        formula: Formula, saved: Tensors, given: Tensors, given_dims: Any, needs: Any, of: range
    ) -> Any:
        def one(saved: Tensors, given: Tensors, _: Tensor) -> dict[int, Tensor]:
            found = zip(of, formula(saved, given, needs), needs, strict=True)
            return {place: _fitted(x, *likes[place]) for place, x, need in found if need}

        present = [None if x is None else dim for x, dim in zip(given, given_dims, strict=True)]
        in_dims = [dims[place] for place in how.saved], present, 0
        marker = torch.empty(size, 0, device="cpu")
        return how.vmap(one, in_dims, 0, randomness)(list(saved), list(given), marker)

    def backward(saved: Tensors, grads: Tensors, needs: Sequence[bool]) -> Tensors:
        found = each(how.backward, saved, grads, [0] * len(grads), needs, inputs)
        return [_for_input(found[at], dims[at]) if at in found else None for at in inputs]

    def jvp(saved: Tensors, tangents: Tensors, needs: Sequence[bool]) -> Tensors:
        return list(each(how.jvp, saved, tangents, dims[: len(inputs)], needs, results).values())

    return how._replace(backward=backward, jvp=jvp)


def _fitted(found: Tensor | None, shape: torch.Size, dtype: torch.dtype, device: Any) -> Tensor:
    """Autograd sums what was broadcast, but would take the batch for such a dim."""
    if found is None:
        return torch.zeros(shape, dtype=dtype, device=device)
    return found if found.shape == shape else found.sum_to_size(shape)


def _for_input(grads: Tensor, dim: int | None) -> Tensor:
    return grads.sum(0) if dim is None else grads.movedim(0, dim)
