"""Comparing first and second derivatives with finite differences."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules.core import dispatch
from batchrules.testing.checks import name_of
from batchrules.testing.slices import distinct_slices

Tensors = tuple[Tensor, ...]
# Real float64 tensors in, and a tuple of them out.
Function = Callable[..., Tensors]

_STEP = 1e-6
# What rounding does to a difference quotient, per unit of the function's value.
_ROUNDING = 16 * torch.finfo(torch.float64).eps / _STEP


class _Way(NamedTuple):
    """Where vmap stands in a stack of transforms. ``{}`` stands for the derivatives' names."""

    template: str
    inside: bool = False
    over_directions: bool = False
    outside: bool = False


_WAYS = (
    _Way("{}"),
    _Way("vmap of {}", outside=True),
    _Way("{} of vmap", inside=True),
    _Way("{}", over_directions=True),
)
_JACOBIANS = {"vjp": "jacrev", "jvp": "jacfwd"}


def check_derivatives(
    fn: Callable[..., Any], /, *example: Any, rtol: float = 1e-5, atol: float = 1e-7, **kwargs: Any
) -> None:
    """Raise AssertionError unless the derivatives of ``fn`` equal finite differences.

    ``fn(*example, **kwargs)`` is one call, at a point where ``fn`` is smooth. Its floating-point
    and complex tensors are cast to double precision and differentiated; close over a tensor to
    keep it constant. Tried along seeded random directions: ``vjp``, ``jvp`` and each of them on
    top of each; alone, under vmap, around vmap, and mapped over directions as in a Jacobian.

    Nothing is skipped: a derivative that raises fails, and one that is absent counts as zero.
    """
    leaves, spec = pytree.tree_flatten((example, kwargs))
    paths = [path[1:] for path, _ in pytree.tree_leaves_with_path((example, kwargs))]
    positions = [i for i, leaf in enumerate(leaves) if _is_differentiable(leaf)]

    def function(*reals: Tensor) -> Tensors:
        filled = list(leaves)
        for i, real in zip(positions, reals, strict=True):
            filled[i] = torch.view_as_complex(real.contiguous()) if leaves[i].is_complex() else real
        copies = pytree.tree_map_only(Tensor, torch.clone, filled)  # ``fn`` may write to them.
        args, kwargs = pytree.tree_unflatten(copies, spec)
        results = filter(_is_differentiable, pytree.tree_leaves(fn(*args, **kwargs)))
        return tuple(map(_as_real, results))

    point = tuple(_as_real(leaves[i].detach()).double().contiguous() for i in positions)
    results = function(*point)
    if not (point and results):
        raise ValueError(
            "check_derivatives has nothing to check: the example and the result each need a "
            "floating-point or complex tensor that is not empty"
        )
    if any(result.dtype != torch.float64 for result in results):
        raise ValueError(
            f"finite differences need double precision, but {name_of(fn)} returns "
            f"{[result.dtype for result in results]} for double-precision arguments"
        )
    labels = [f"argument{pytree.keystr(paths[i])}" for i in positions]
    checker = _Checker(name_of(fn), function, point, rtol, atol)
    checker.check((), point, labels)
    for mode, like, kind in (("vjp", results, "cotangent"), ("jvp", point, "tangent")):
        directions = checker.random(like)
        checker.check((mode,), point + directions, labels + [f"a {kind}"] * len(directions))


class _Slopes(NamedTuple):
    """Difference quotients of every result along a direction in one input, and their errors."""

    values: Tensors
    errors: Tensors


class _Checker:
    def __init__(
        self, name: str, function: Function, point: Tensors, rtol: float, atol: float
    ) -> None:
        self.name, self.function, self.rtol, self.atol = name, function, rtol, atol
        self.generator = torch.Generator().manual_seed(0)
        self.neighbours = [versions[1:] for versions in distinct_slices(function, point, 3)]

    def random(self, like: Sequence[Tensor]) -> Tensors:
        draw = functools.partial(torch.randn, generator=self.generator, device="cpu")
        return tuple(draw(t.shape, dtype=t.dtype).to(t.device) for t in like)

    def check(self, inner: tuple[str, ...], point: Tensors, labels: list[str]) -> None:
        """Check both derivatives of the function, or of its ``inner`` derivative.

        The inner derivative is a function of its direction too, so ``point`` includes that.
        """
        counts = [len(self.neighbours)] * len(inner)
        target = self._stack(inner, counts, _WAYS[0])
        tangents = self.random(point)
        slopes = [self._slopes(target, point, i, tangent) for i, tangent in enumerate(tangents)]
        cotangents = self.random(slopes[0].values)

        for way, mode in itertools.product(_WAYS, _JACOBIANS):
            modes = (*inner, mode)
            derivative = self._stack(modes, [*counts, len(point)], way)
            try:
                found = derivative(*point, *(tangents if mode == "jvp" else cotangents))
            except Exception as error:
                problem = f"raised {type(error).__name__}: {error}"
                raise self._failure(modes, way, problem) from error
            if mode == "jvp":
                mismatch = _forward_mismatch(found, slopes)
            else:
                mismatch = _reverse_mismatch(found, slopes, tangents, cotangents, labels)
            if mismatch:
                raise self._failure(modes, way, f"differs from finite differences\n{mismatch}")

    def _slopes(self, function: Function, point: Tensors, index: int, tangent: Tensor) -> _Slopes:
        ahead, behind = (
            function(*point[:index], point[index] + step * tangent, *point[index + 1 :])
            for step in (_STEP, -_STEP)
        )
        values = tuple((a - b).detach() / (2 * _STEP) for a, b in zip(ahead, behind, strict=True))
        errors = tuple(
            self.atol + self.rtol * value.abs() + _ROUNDING * result.detach().abs()
            for value, result in zip(values, ahead, strict=True)
        )
        return _Slopes(values, errors)

    def _stack(self, modes: Sequence[str], counts: Sequence[int], way: _Way) -> Function:
        """Apply ``modes``, innermost first. Each appends a direction to its ``count`` inputs."""
        function = _in_batch(self.function, self.neighbours) if way.inside else self.function
        for mode, count in zip(modes, counts, strict=True):
            function = _derivative(function, mode, count, way.over_directions)
        return _in_batch(function, self.neighbours) if way.outside else function

    def _failure(self, modes: Sequence[str], way: _Way, problem: str) -> AssertionError:
        names = (_JACOBIANS[mode] if way.over_directions else mode for mode in reversed(modes))
        stack = way.template.format(" of ".join(names))
        hint = "" if dispatch.is_installed() else "\nbatchrules.install() has not been called."
        return AssertionError(f"{stack} of {self.name} {problem}{hint}")


def _derivative(function: Function, mode: str, count: int, over_directions: bool) -> Function:
    def derivative(*args: Tensor) -> Tensors:
        point, directions = args[:count], args[count:]
        pullback = torch.func.vjp(function, *point)[1] if mode == "vjp" else None

        def apply(*along: Tensor) -> Tensors:
            return pullback(along) if pullback else torch.func.jvp(function, point, along)[1]

        return (_in_batch(apply, []) if over_directions else apply)(*directions)

    return derivative


def _in_batch(function: Function, neighbours: list[list[Tensor]]) -> Function:
    """The same function, as the middle slice of a vmap. The point's ``neighbours`` are given."""

    def middle_slice(*args: Tensor) -> Tensors:
        directions = (x.detach() for x in args[len(neighbours) :])
        around = [*neighbours, *([x.cos(), x.sin()] for x in directions)]
        batches = (torch.stack([a, x, b]) for x, (a, b) in zip(args, around, strict=True))
        return tuple(result[1] for result in torch.func.vmap(function)(*batches))

    return middle_slice


def _forward_mismatch(found: Tensors, slopes: list[_Slopes]) -> str | None:
    """The tangent of each result is the sum of its slopes."""
    for index, tangent in enumerate(found):
        expected = torch.stack([slope.values[index] for slope in slopes]).sum(0)
        allowed = torch.stack([slope.errors[index] for slope in slopes]).sum(0)
        if problem := _mismatch(tangent, expected, allowed):
            return f"  in the tangent of result {index}: {problem}"
    return None


def _reverse_mismatch(
    found: Tensors, slopes: list[_Slopes], tangents: Tensors, cotangents: Tensors, labels: list[str]
) -> str | None:
    """Each gradient times its tangent is the cotangent times the slope along that tangent."""

    def weighted(tensors: Tensors) -> Tensor:
        return torch.cat([(t * c).flatten() for t, c in zip(tensors, cotangents, strict=True)])

    for gradient, slope, tangent, label in zip(found, slopes, tangents, labels, strict=True):
        expected, allowed = weighted(slope.values).sum(), weighted(slope.errors).norm()
        if problem := _mismatch((gradient * tangent).sum(), expected, allowed):
            return f"  along a random direction in {label}: {problem}"
    return None


def _mismatch(found: Tensor, expected: Tensor, allowed: Tensor) -> str | None:
    if found.shape != expected.shape:
        return f"shape {tuple(found.shape)}, but expected {tuple(expected.shape)}"
    if not expected.isfinite().all():
        return "the finite differences are not finite; choose another example"
    excess = ((found - expected).abs() - allowed).nan_to_num(nan=torch.inf).flatten()
    worst = excess.argmax()
    if excess[worst] <= 0:
        return None
    got, wanted = (t.flatten()[worst].item() for t in (found, expected))
    absent = "" if found.any() else ". The derivative is absent or zero"
    return f"got {got:.8g}, but expected {wanted:.8g}{absent}"


def _is_differentiable(leaf: Any) -> bool:
    is_inexact = isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())
    return is_inexact and leaf.numel() > 0


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
