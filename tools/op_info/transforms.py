"""The transforms under test, each with a reference in plain autograd and Python loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import grad, jvp, vjp
from torch.testing._internal.opinfo.core import OpInfo

from batchrules import loop
from batchrules.testing.layouts import SLICES, dense_copy
from tools.op_info.samples import TEMPORARIES, Sample, main_dtype, name_of

Function = Callable[..., Sequence[Tensor]]
# Maps a function over the batch: by vmap on one side of a comparison, by a loop on the other.
Mapper = Callable[[Function], Function]

# Its backward is Python that adds the cotangent into buffers of its own, which cannot take a batch.
# The older vmap starts after the forward pass, so no rewrite can stand in front of it.
WRITES_INTO_SHARED_BUFFERS = "nn.functional.linear_cross_entropy.chunked_none"
# In plain autograd, and so in the loop that the older vmap stands for.
_NO_TANGENT_IN_BACKWARD = (
    "nn.functional.huber_loss",
    "nn.functional.soft_margin_loss",
    "grid_sampler_3d",
)
# In plain autograd, their half-precision results get a float32 tangent.
_WIDENS_ITS_TANGENT = ("grid_sampler_3d", "nn.functional.grid_sample", "renorm")


class Comparison(NamedTuple):
    """Given the means to map, ``actual`` and ``expected`` are equal functions of the batches."""

    versions: list[list[Tensor]]
    written: set[int]
    actual: Callable[[Mapper], Function]
    expected: Callable[[Mapper], Function]
    # The last so many tensors are the cotangent of one call: a vmap batches all or none of them.
    cotangents: int = 0
    # What maps ``actual``, if not ``torch.func.vmap``.
    vmap: Callable[[Function, Any], Function] | None = None
    # Another way to ``expected`` in plain autograd, where PyTorch's formulas may differ by mode.
    other_expected: Callable[[Mapper], Function] | None = None


class Transform(NamedTuple):
    name: str
    compare: Callable[[Sample], Comparison]
    derivative: Literal["reverse", "forward"] | None = None
    in_place: bool = False
    depth: int = 1
    order: int = 1

    def applies_to(self, op: OpInfo) -> bool:
        if self.in_place and op.inplace_variant is None:
            return False
        if self.derivative is None:
            return True
        if self.in_place and self.derivative == "forward" and op.name == "nn.functional.rrelu":
            return False  # Its OpInfo claims a formula that eager mode lacks.
        if self.name.startswith("older vmap(vjp") and name_of(op) == WRITES_INTO_SHARED_BUFFERS:
            return False
        if self.compare is _older_vmap_of_forward_hvp and op.name in _NO_TANGENT_IN_BACKWARD:
            return False
        if self.order == 2 and op.name == "nn.functional.ctc_loss":
            return False  # The same goes for its second derivative.
        dtype = main_dtype(op)
        return (
            (dtype.is_floating_point or dtype.is_complex)
            and (op.supports_inplace_autograd if self.in_place else op.supports_autograd)
            and (op.supports_forward_ad or self.derivative == "reverse")
            and (op.supports_gradgrad or self.order == 1)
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
    reference = _jvp_in_dtype_of_result if sample.name in _WIDENS_ITS_TANGENT else _jvp
    return Comparison([*sample.versions, *tangents], sample.written, *_sides(side, jvp, reference))


def older_vmap(function: Function, in_dims: Sequence[int | None]) -> Function:
    """The vmap of ``is_grads_batched`` and ``vectorize``, whose callers put the batch first."""

    def mapped(*args: Tensor) -> Sequence[Tensor]:
        pairs = zip(args, in_dims, strict=True)
        moved = [x if dim is None else x.movedim(dim, 0) for x, dim in pairs]
        dims = tuple(dim and 0 for dim in in_dims)
        return torch._vmap_internals._vmap(lambda *xs: tuple(function(*xs)), dims)(*moved)

    return mapped


def _older_vmap_of_values(sample: Sample) -> Comparison:
    """A custom backward may call any op on its batch of cotangents."""
    return _values(sample)._replace(vmap=older_vmap)


def _older_vmap_of_pull_back(sample: Sample) -> Comparison:
    """As in ``torch.autograd.grad(is_grads_batched=True)``."""
    newer = _vmap_of_pull_back(sample)
    return newer._replace(actual=newer.expected, vmap=older_vmap)


def _older_vmap_of_jvp(sample: Sample) -> Comparison:
    """As in ``jacobian(vectorize=True, strategy="forward-mode")``: only tangents are batched."""

    def side(over_batch: Mapper) -> Function:
        function, *primals = _partial(_pure(sample), sample, [*map(dense_copy, sample.tensors)])
        return over_batch(lambda *tangents: _jvp(function, primals, tangents)[1])

    tangents = _directions([sample.tensors[i] for i in sample.differentiable])
    return Comparison(tangents, set(), side, side, len(tangents), older_vmap)


def _older_vmap_of_hvp(sample: Sample) -> Comparison:
    """As in ``hessian(vectorize=True)``: a batch of cotangents for the gradient."""

    def side(over_batch: Mapper) -> Function:
        function, *primals = _partial(_pure(sample), sample, [*map(dense_copy, sample.tensors)])
        _, pull_back = _vjp(_plain_grad(_loss(function, is_linear=False)), *primals)
        return over_batch(lambda *vectors: pull_back(list(vectors)))

    vectors = _directions([sample.tensors[i] for i in sample.differentiable])
    return Comparison(vectors, set(), side, side, len(vectors), older_vmap)


def _older_vmap_of_forward_hvp(sample: Sample) -> Comparison:
    """As in ``hessian(vectorize=True, outer_jacobian_strategy="forward-mode")``."""

    def side(over_batch: Mapper) -> Function:
        function, *primals = _partial(_pure(sample), sample, [*map(dense_copy, sample.tensors)])
        loss = _loss(function, is_linear=False)
        return over_batch(lambda *vectors: _plain_forward_over_reverse(loss, primals, vectors))

    vectors = _directions([sample.tensors[i] for i in sample.differentiable])
    return Comparison(vectors, set(), side, side, len(vectors), older_vmap)


def _vmap_of_hvp(sample: Sample) -> Comparison:
    """Formulas take another path for each tangent that is absent. So the loss is also linear,
    which makes the cotangent a constant, and is also a function of each tensor alone."""
    count, every = len(sample.tensors), range(len(sample.differentiable))
    variants = [(False, list(every)), *((True, [i]) for i in every)]

    def side(hvp: Callable[..., Any], over_batch: Mapper) -> Function:
        def products(*args: Tensor) -> Sequence[Tensor]:
            found: list[Tensor] = []
            for is_linear, chosen in variants:
                places = [sample.differentiable[i] for i in chosen]
                function, *primals = _of_some(_pure(sample), places, args[:count])
                found += hvp(_loss(function, is_linear), primals, [args[count + i] for i in chosen])
            return found

        return over_batch(products)

    vectors = _directions([sample.tensors[i] for i in sample.differentiable])
    sides = _sides(side, _forward_over_reverse, _reverse_over_reverse)
    other = functools.partial(side, _plain_forward_over_reverse)
    return Comparison([*sample.versions, *vectors], sample.written, *sides, other_expected=other)


def _hvp(sample: Sample) -> Comparison:
    return _vmap_of_hvp(sample)._replace(vmap=loop)


def _loss(function: Function, is_linear: bool) -> Callable[..., Tensor]:
    def loss(*primals: Tensor) -> Tensor:
        # In full precision, so that only the op rounds.
        outputs = [t.cdouble() if t.is_complex() else t.double() for t in function(*primals)]
        pairs = zip(outputs, _weights(*((t.shape, t.dtype) for t in outputs)), strict=True)
        terms = [(output * weight).real.sum() for output, weight in pairs]
        return torch.stack([term if is_linear else term * term for term in terms]).sum()

    return loss


@functools.cache
def _weights(*kinds: tuple[torch.Size, torch.dtype]) -> list[Tensor]:
    """The same on each side. No random op, since vmap would refuse it."""
    with torch._C._DisableFuncTorch():
        return [torch.arange(s.numel()).add(1).cos().view(s).to(dtype) for s, dtype in kinds]


def _forward_over_reverse(loss: Any, primals: Sequence[Tensor], vectors: Sequence[Tensor]) -> Any:
    return jvp(grad(loss, tuple(range(len(primals)))), tuple(primals), tuple(vectors))[1]


def _reverse_over_reverse(loss: Any, primals: Sequence[Tensor], vectors: Sequence[Tensor]) -> Any:
    """The same product, since a Hessian is symmetric, in plain autograd."""
    return _vjp(_plain_grad(loss), *primals)[1](list(vectors))


def _plain_forward_over_reverse(loss: Any, primals: Sequence[Tensor], vectors: Any) -> Any:
    """Not the same where the gradient holds by convention: at a kink, or for an op that takes its
    input for symmetric or triangular."""
    return _jvp(_plain_grad(loss), [x.detach().requires_grad_() for x in primals], vectors)[1]


def _plain_grad(loss: Callable[..., Tensor]) -> Function:
    def gradients(*leaves: Tensor) -> Sequence[Tensor]:
        value = loss(*leaves)
        if not value.requires_grad:
            return [torch.zeros_like(leaf) for leaf in leaves]
        return torch.autograd.grad(value, leaves, create_graph=True, materialize_grads=True)

    return gradients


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
    return _of_some(function, sample.differentiable, tensors)


def _of_some(function: Function, places: Sequence[int], tensors: Sequence[Tensor]) -> list[Any]:
    def of_primals(*primals: Tensor) -> Sequence[Tensor]:
        given = dict(zip(places, primals, strict=True))
        return function(*(given.get(i, tensor) for i, tensor in enumerate(tensors)))

    return [of_primals, *(tensors[i] for i in places)]


def _directions(tensors: Sequence[Tensor], count: int = SLICES) -> list[list[Tensor]]:
    """Random tangents or cotangents that depend only on the shapes and dtypes."""
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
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


def _jvp_in_dtype_of_result(function: Function, *point: Sequence[Tensor]) -> Any:
    results, tangents = _jvp(function, *point)
    return results, [t.to(result.dtype) for t, result in zip(tangents, results, strict=True)]


VMAP = Transform("vmap", _values)
IN_PLACE = Transform("in-place", _values, in_place=True)
NESTED = Transform("vmap(vmap)", _values, depth=2)
VMAP_VJP = Transform("vmap(vjp)", _vmap_of_vjp, "reverse")
NESTED_VJP = Transform("vmap(vmap(vjp))", _vmap_of_vjp, "reverse", depth=2)
IN_PLACE_VJP = Transform("in-place vmap(vjp)", _vmap_of_vjp, "reverse", in_place=True)
COTANGENT = Transform("cotangent only", _vmap_of_pull_back, "reverse")
VJP_VMAP = Transform("vjp(vmap)", _vjp_of_vmap, "reverse")
VMAP_JVP = Transform("vmap(jvp)", _vmap_of_jvp, "forward")
IN_PLACE_JVP = Transform("in-place vmap(jvp)", _vmap_of_jvp, "forward", in_place=True)
NESTED_JVP = Transform("vmap(vmap(jvp))", _vmap_of_jvp, "forward", depth=2)
JVP_GRAD = Transform("jvp(grad)", _hvp, "forward", order=2)
VMAP_JVP_GRAD = Transform("vmap(jvp(grad))", _vmap_of_hvp, "forward", order=2)
OLDER_VMAP = Transform("older vmap", _older_vmap_of_values)
OLDER_IN_PLACE = Transform("in-place older vmap", _older_vmap_of_values, in_place=True)
OLDER_NESTED = Transform("older vmap(older vmap)", _older_vmap_of_values, depth=2)
OLDER_VJP = Transform("older vmap(vjp)", _older_vmap_of_pull_back, "reverse")
OLDER_JVP = Transform("older vmap(jvp)", _older_vmap_of_jvp, "forward")
OLDER_IN_PLACE_JVP = OLDER_JVP._replace(name="in-place older vmap(jvp)", in_place=True)
OLDER_HESSIAN = Transform("older vmap(vjp(grad))", _older_vmap_of_hvp, "reverse", order=2)
OLDER_JVP_GRAD = Transform("older vmap(jvp(grad))", _older_vmap_of_forward_hvp, "forward", order=2)

OLDER = (
    *(OLDER_VMAP, OLDER_IN_PLACE, OLDER_NESTED),
    *(OLDER_VJP, OLDER_JVP, OLDER_IN_PLACE_JVP, OLDER_HESSIAN, OLDER_JVP_GRAD),
)
TRANSFORMS = (
    *(VMAP, IN_PLACE, NESTED),
    *(VMAP_VJP, NESTED_VJP, IN_PLACE_VJP, COTANGENT, VJP_VMAP),
    *(VMAP_JVP, NESTED_JVP, IN_PLACE_JVP),
    *(JVP_GRAD, VMAP_JVP_GRAD),
    *OLDER,
)
