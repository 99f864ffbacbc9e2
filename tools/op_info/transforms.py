"""The transforms under test, each with a reference in plain autograd and Python loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import jvp, vjp
from torch.testing._internal.opinfo.core import OpInfo

from batchrules.testing.layouts import SLICES, dense_copy
from tools.op_info.samples import TEMPORARIES, Sample, main_dtype

Function = Callable[..., Sequence[Tensor]]
# Maps a function over the batch: by vmap on one side of a comparison, by a loop on the other.
Mapper = Callable[[Function], Function]


class Comparison(NamedTuple):
    """Given the means to map, ``actual`` and ``expected`` are equal functions of the batches."""

    versions: list[list[Tensor]]
    written: set[int]
    actual: Callable[[Mapper], Function]
    expected: Callable[[Mapper], Function]
    # The last so many tensors are the cotangent of one call: a vmap batches all or none of them.
    cotangents: int = 0


class Transform(NamedTuple):
    name: str
    compare: Callable[[Sample], Comparison]
    derivative: Literal["reverse", "forward"] | None = None
    in_place: bool = False
    depth: int = 1

    def applies_to(self, op: OpInfo) -> bool:
        if self.in_place and op.inplace_variant is None:
            return False
        if self.derivative is None:
            return True
        if self.in_place and self.derivative == "forward" and op.name == "nn.functional.rrelu":
            return False  # Its OpInfo claims a formula that eager mode lacks.
        dtype = main_dtype(op)
        return (
            (dtype.is_floating_point or dtype.is_complex)
            and (op.supports_inplace_autograd if self.in_place else op.supports_autograd)
            and (op.supports_forward_ad or self.derivative == "reverse")
        )


def of_values(function: Function, versions: list[list[Tensor]], written: set[int]) -> Comparison:
    def mapped(over_batch: Mapper) -> Function:
        return over_batch(function)

    return Comparison(versions, written, mapped, mapped)


def _values(sample: Sample) -> Comparison:
    return of_values(sample, sample.versions, sample.written)


def _vmap_of_vjp(sample: Sample) -> Comparison:
    function, count = _pure(sample), len(sample.tensors)

    def side(linearize: Callable[..., Any], over_batch: Mapper) -> Function:
        def gradients(*args: Tensor) -> Sequence[Tensor]:
            outputs, pull_back = linearize(*_partial(function, sample, args[:count]))
            return [*outputs, *pull_back(list(args[count:]))]

        return over_batch(gradients)

    cotangents = _directions(function(*map(dense_copy, sample.tensors)))
    versions = [*sample.versions, *cotangents]
    return Comparison(versions, sample.written, *_sides(side, vjp, _vjp), len(cotangents))


def _vmap_of_pull_back(sample: Sample) -> Comparison:
    """As in ``jacrev``: the forward pass runs outside vmap, and only the cotangent is batched."""
    function = _pure(sample)

    def side(linearize: Callable[..., Any], over_batch: Mapper) -> Function:
        _, pull_back = linearize(*_partial(function, sample, [*map(dense_copy, sample.tensors)]))
        return over_batch(lambda *cotangents: pull_back(list(cotangents)))

    cotangents = _directions(function(*map(dense_copy, sample.tensors)))
    return Comparison(cotangents, set(), *_sides(side, vjp, _vjp), len(cotangents))


def _vjp_of_vmap(sample: Sample) -> Comparison:
    def side(linearize: Callable[..., Any], over_batch: Mapper) -> Function:
        def gradients(*args: Tensor) -> Sequence[Tensor]:
            outputs, pull_back = linearize(*_partial(over_batch(_pure(sample)), sample, args))
            return [*outputs, *pull_back([first for first, *_ in _directions(outputs, 1)])]

        return gradients

    return Comparison(sample.versions, sample.written, *_sides(side, vjp, _vjp))


def _vmap_of_jvp(sample: Sample) -> Comparison:
    count = len(sample.tensors)

    def side(push_forward: Callable[..., Any], over_batch: Mapper) -> Function:
        def derivatives(*args: Tensor) -> Sequence[Tensor]:
            function, *primals = _partial(_pure(sample), sample, args[:count])
            outputs, tangents = push_forward(function, tuple(primals), args[count:])
            return [*outputs, *tangents]

        return over_batch(derivatives)

    tangents = _directions([sample.tensors[i] for i in sample.differentiable])
    return Comparison([*sample.versions, *tangents], sample.written, *_sides(side, jvp, _jvp))


def _sides(side: Callable[..., Function], tested: Any, reference: Any) -> list[Any]:
    return [functools.partial(side, tested), functools.partial(side, reference)]


def _pure(sample: Sample) -> Function:
    """The sample's differentiable results, without its writes to the arguments."""

    def function(*tensors: Tensor) -> list[Tensor]:
        copy = TEMPORARIES[sample.temporary]
        results = sample(*(copy(t) if i in sample.written else t for i, t in enumerate(tensors)))
        return [t for t in results if t.is_floating_point() or t.is_complex()]

    return function


def _partial(function: Function, sample: Sample, tensors: Sequence[Tensor]) -> list[Any]:
    """``function`` as one of the differentiable tensors alone, followed by those tensors."""

    def of_primals(*primals: Tensor) -> Sequence[Tensor]:
        given = dict(zip(sample.differentiable, primals, strict=True))
        return function(*(given.get(i, tensor) for i, tensor in enumerate(tensors)))

    return [of_primals, *(tensors[i] for i in sample.differentiable)]


def _directions(tensors: Sequence[Tensor], count: int = SLICES) -> list[list[Tensor]]:
    """Random tangents or cotangents that depend only on the shapes and dtypes."""
    generator = torch.Generator().manual_seed(0)
    return [list(torch.randn(count, *t.shape, dtype=t.dtype, generator=generator)) for t in tensors]


def _vjp(function: Function, *primals: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
    """``torch.func.vjp`` in plain autograd, which no rule or rewrite can reach."""
    leaves = [primal.detach().requires_grad_() for primal in primals]
    outputs = function(*leaves)

    def pull_back(cotangents: list[Tensor]) -> Sequence[Tensor]:
        used = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
        if not used:
            return [torch.zeros_like(leaf) for leaf in leaves]
        results, vectors = zip(*used, strict=True)
        return torch.autograd.grad(
            results, leaves, vectors, retain_graph=True, materialize_grads=True
        )

    return [output.detach() for output in outputs], pull_back


def _jvp(function: Function, primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any:
    """``torch.func.jvp`` in plain autograd."""
    with forward_ad.dual_level():
        results = function(*map(forward_ad.make_dual, primals, tangents))
        duals = [forward_ad.unpack_dual(result) for result in results]
    return (
        [dual.primal for dual in duals],
        [torch.zeros_like(primal) if tangent is None else tangent for primal, tangent in duals],
    )


VMAP = Transform("vmap", _values)
IN_PLACE = Transform("in-place", _values, in_place=True)
NESTED = Transform("vmap(vmap)", _values, depth=2)
VMAP_VJP = Transform("vmap(vjp)", _vmap_of_vjp, "reverse")
IN_PLACE_VJP = Transform("in-place vmap(vjp)", _vmap_of_vjp, "reverse", in_place=True)
COTANGENT = Transform("cotangent only", _vmap_of_pull_back, "reverse")
VJP_VMAP = Transform("vjp(vmap)", _vjp_of_vmap, "reverse")
VMAP_JVP = Transform("vmap(jvp)", _vmap_of_jvp, "forward")
IN_PLACE_JVP = Transform("in-place vmap(jvp)", _vmap_of_jvp, "forward", in_place=True)

TRANSFORMS = (
    *(VMAP, IN_PLACE, NESTED),
    *(VMAP_VJP, IN_PLACE_VJP, COTANGENT, VJP_VMAP),
    *(VMAP_JVP, IN_PLACE_JVP),
)
