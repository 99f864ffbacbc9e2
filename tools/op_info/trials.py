"""Comparing vmap with the loop, on some of an op's samples batched in some of the ways."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from batchrules import loop
from batchrules._torch import dispatcher
from batchrules.testing.checks import strided_copy
from batchrules.testing.layouts import Layout, batchings, build_batch
from tools.op_info.samples import TEMPORARIES, Sample, samples_of
from tools.op_info.transforms import Comparison, Function, Transform, older_vmap

Verdict = Literal["wrong", "raised", "looped", "ill-conditioned", "right"]
Batching = tuple[tuple[int, ...], list[Layout]]

# Relative to the largest entry, since a sum rounds in proportion to its largest term.
_TOLERANCES = {16: 4e-2, 32: 1e-4, 64: 1e-9}
_ROUNDED_RUNS = 16
_UNINITIALIZED = ("empty_like", "new_empty", "new_empty_strided")
# These refuse a slice with gaps in a loop too, so their batch dim is outermost in memory.
_NEEDS_DENSE_SLICES = ("native_group_norm", "view", "view_as", "view_as_complex", "view_copy")


class Effort(NamedTuple):
    """At most so many samples (None for all), which share so many batchings, two each at least."""

    samples: int | None
    batchings: int


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


def outcomes(
    name: str, transform: Transform, dtype: torch.dtype, effort: Effort
) -> Iterator[Outcome]:
    """One outcome for each call that works in the loop."""
    # Each transform draws other samples, but always the same ones.
    draw = random.Random(f"{name} {transform.name} {dtype}")
    samples = samples_of(name, dtype, transform.in_place)
    if transform.derivative:
        samples = [sample for sample in samples if sample.differentiable]
    chosen = _spread(samples, effort.samples, draw)
    # PyTorch's backward of a write to a view refuses a shared cotangent, and no rule can reach it.
    is_forward = transform.derivative == "forward"
    kinds = [kind for kind in TEMPORARIES if is_forward or "view" not in kind]
    temporaries = itertools.cycle(random.Random(name).sample(kinds, len(kinds)))
    for sample in chosen:
        try:
            comparison = transform.compare(sample)
        except Exception:  # The sample does not run in eager mode.
            continue
        ways = ways_to_batch(comparison, transform.depth)
        if comparison.vmap is loop:  # Nothing is batched, so one way is as good as another.
            ways = ways[:1]
        count = max(2, effort.batchings // len(chosen))
        for way in ways[:1] + draw.sample(ways[1:], min(count - 1, len(ways[1:]))):
            if transform.in_place and transform.derivative:
                sample.temporary = next(temporaries)
            if outcome := judge(sample, comparison, way):
                yield outcome


def _spread(samples: list[Sample], count: int | None, draw: random.Random) -> list[Sample]:
    """One sample from each of ``count`` stretches of the list, where neighbours are alike."""
    if count is None or len(samples) <= count:
        return samples
    bounds = [len(samples) * i // count for i in range(count + 1)]
    return [samples[draw.randrange(bounds[i], bounds[i + 1])] for i in range(count)]


def ways_to_batch(comparison: Comparison, depth: int = 1) -> list[Batching]:
    """Those of ``check_rule`` with several slices. The first batches all, along different dims."""
    count = len(comparison.versions)
    return _ways(count, frozenset(comparison.written), comparison.cotangents, depth)


@functools.cache
def _ways(count: int, written: frozenset[int], tied: int, depth: int) -> list[Batching]:
    def variety(way: Batching) -> tuple[bool, int]:
        places = {layout.places for layout in way[1]}
        return (None,) not in places, len(places)

    def levels(layout: Layout) -> tuple[bool, ...]:
        return tuple(place is not None for place in layout.places)

    ways = [
        (sizes, layouts)
        for sizes, layouts in batchings(count, set(written))
        if len(sizes) == depth
        and min(sizes) > 1
        and len({levels(layout) for layout in layouts[count - tied :]}) < 2
    ]
    return sorted(ways, key=variety, reverse=True)


def judge(sample: Sample, comparison: Comparison, way: Batching) -> Outcome | None:
    """None if the loop refuses the call, so that there is nothing to compare with."""
    trial = Trial(sample, comparison, way)
    expected = trial.in_loop()
    if isinstance(expected, Exception):
        return None
    with dispatcher.fallback_disabled():
        outcome = trial.against(expected)
    if outcome.verdict != "raised" or "hit the vmap fallback" not in outcome.detail:
        return outcome
    retried = trial.against(expected)
    is_loop = retried.verdict == "right" or retried == outcome
    return Outcome("looped", outcome.detail) if is_loop else retried


class Trial:
    """One comparison, batched in one way."""

    def __init__(self, sample: Sample, comparison: Comparison, way: Batching) -> None:
        self.sample, self.comparison = sample, comparison
        sizes, layouts = way
        if sample.name in _NEEDS_DENSE_SLICES:
            layouts = [Layout(tuple(p and 0.0 for p in layout.places)) for layout in layouts]
        pairs = zip(comparison.versions, layouts, strict=True)
        self.args, dims = zip(*(build_batch(v, sizes, layout) for v, layout in pairs), strict=True)
        self.levels = list(zip(*dims, strict=True))
        self.is_strided = layouts[0].strided

    def __str__(self) -> str:
        strided = ", non-contiguous" if self.is_strided else ""
        target = f", written to {self.sample.temporary}" if self.comparison.written else ""
        return f"{self.sample}, in_dims {' of '.join(map(str, self.levels))}{strided}{target}"

    def in_loop(self, args: Sequence[Tensor] = ()) -> list[Tensor] | Exception:
        return self._run(self.comparison.expected, loop, args or self.args)

    def in_vmap(self, args: Sequence[Tensor] = ()) -> list[Tensor] | Exception:
        randomness = "different" if self._may_draw() else "error"
        vmap = functools.partial(torch.func.vmap, randomness=randomness)
        return self._run(self.comparison.actual, self.comparison.vmap or vmap, args or self.args)

    def against(self, expected: list[Tensor] | Exception) -> Outcome:
        """Whether vmap gives these tensors, or raises this type of exception."""
        actual = self.in_vmap()
        if isinstance(expected, Exception):
            if isinstance(actual, type(expected)):
                return Outcome("right")
            instead = repr(actual) if isinstance(actual, Exception) else "nothing"
            return Outcome("wrong", f"{self}: the loop raises {expected!r}, and vmap {instead}")
        if isinstance(actual, Exception):
            # The older vmap has no ``randomness``, and refuses as the newer does by default.
            is_older = self.comparison.vmap is older_vmap
            if is_older and "random operation" in str(actual) and self._may_draw():
                return Outcome("right")
            return Outcome("raised", f"{self}: {type(actual).__name__}: {actual}")
        has_values = not (self.sample.is_random or self.sample.name in _UNINITIALIZED)
        problem = _difference(actual, expected, len(self.args), has_values)
        others = self._other_loops(actual, expected)
        if problem and all(_difference(actual, t, len(self.args), has_values) for t in others):
            is_excused = has_values and self._is_ill_conditioned(actual, expected)
            return Outcome("ill-conditioned" if is_excused else "wrong", f"{self}: {problem}")
        return Outcome("right")

    def _may_draw(self) -> bool:
        """A random op on an empty tensor draws nothing, yet vmap asks what to do about it."""
        tensors = (*self.args, *self.sample.tensors)
        return self.sample.is_random or not all(t.numel() for t in tensors)

    def _other_loops(self, actual: list[Tensor], expected: list[Tensor]) -> Iterator[list[Tensor]]:
        """The loop's results by way of float64, since in less it may be the loop that is off.
        Then those of the other reference, if there is one."""
        wide = self._wide_args()
        runs = [(self.comparison.expected, wide)]
        if other := self.comparison.other_expected:
            runs += [(other, list(self.args)), (other, wide)]
        for side, args in runs:
            if not isinstance(found := self._run(side, loop, args), Exception):
                found = [t.to(like.dtype) for t, like in zip(found, expected, strict=True)]
                yield found
                if side is self.comparison.expected and len(actual) == len(found):
                    # The loop may be off in some results only.
                    triples = zip(actual, expected, found, strict=True)
                    tolerance = _tolerance(expected)
                    yield [z if _mismatch(x, y, tolerance) else y for x, y, z in triples]

    def _is_ill_conditioned(self, actual: list[Tensor], expected: list[Tensor]) -> bool:
        """Whether, wherever vmap misses the tolerance, so does the loop on inputs rounded anew."""
        if _difference(actual, expected, len(self.args), has_values=False):
            return False
        tolerance = _tolerance(expected)
        generator = torch.Generator(torch.get_default_device()).manual_seed(0)
        unexplained = [_misses(*pair, tolerance) for pair in zip(actual, expected, strict=True)]
        for _ in range(_ROUNDED_RUNS):
            moved = self.in_loop([_moved(arg, generator) for arg in self.args])
            if isinstance(moved, Exception):
                return False
            for misses, got, wanted in zip(unexplained, moved, expected, strict=True):
                misses &= ~_misses(got, wanted, tolerance)
        return not any(map(torch.any, unexplained)) and self._is_right_in_float64()

    def _is_right_in_float64(self) -> bool:
        """Without this, a jump in the op, such as at a tie, would excuse any value."""
        got, wanted = self.in_vmap(self._wide_args()), self.in_loop(self._wide_args())
        if isinstance(got, Exception) or isinstance(wanted, Exception):
            return False
        pairs = zip(got, wanted, strict=True)
        return not any((_misses(x, y, _TOLERANCES[64]) & y.isfinite()).any() for x, y in pairs)

    def _wide_args(self) -> list[Tensor]:
        return [arg.double() if arg.is_floating_point() else arg for arg in self.args]

    def _run(
        self, side: Callable[..., Function], mapper: Any, args: Sequence[Tensor]
    ) -> list[Tensor] | Exception:
        """The results, then the arguments as they are after the call."""

        def over_batch(function: Function) -> Function:
            for in_dims in reversed(self.levels):
                function = mapper(function, in_dims)
            return function

        copies = [strided_copy(arg) for arg in args]
        # Under vmap, an op such as squeeze_ reshapes the tensor that holds the whole batch.
        aliases = [copy.detach() for copy in copies]
        try:
            return [*side(over_batch)(*aliases), *copies]
        except Exception as error:
            return error


def _difference(
    actual: list[Tensor], expected: list[Tensor], arguments: int, has_values: bool
) -> str | None:
    if len(actual) != len(expected):
        return f"{len(actual) - arguments} results, but {len(expected) - arguments} in the loop"
    results = len(expected) - arguments
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        label = f"result {index}" if index < results else f"argument {index - results} afterwards"
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return f"{label} is {got.dtype}{[*got.shape]}, not {wanted.dtype}{[*wanted.shape]}"
        if has_values and (problem := _mismatch(got, wanted, _tolerance(expected))):
            return f"{label}: {problem}"
    return None


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _tolerance(tensors: list[Tensor]) -> float:
    bits = min((torch.finfo(t.dtype).bits for t in tensors if _is_inexact(t)), default=64)
    return _TOLERANCES[max(bits, 16)]


def _moved(x: Tensor, generator: torch.Generator) -> Tensor:
    """With the same strides, and each element at most one rounding away."""
    if not _is_inexact(x):
        return x
    steps = torch.randint(-1, 2, x.shape, generator=generator).double()
    wide = x.to(torch.complex128 if x.is_complex() else torch.float64)
    return strided_copy(x).copy_(wide + wide * steps * torch.finfo(x.dtype).eps)


def _misses(got: Tensor, wanted: Tensor, tolerance: float) -> Tensor:
    got, wanted = (t.detach().to(torch.complex128) for t in (got, wanted))
    return ~torch.isclose(got, wanted, tolerance, tolerance * _scale(wanted), equal_nan=True)


def _scale(x: Tensor) -> float:
    return max(x.abs().nan_to_num(nan=0, posinf=0).max().item(), 1) if x.numel() else 1


def _mismatch(got: Tensor, wanted: Tensor, tolerance: float) -> str | None:
    rtol = atol = 0.0
    if wanted.is_floating_point() or wanted.is_complex():
        wide = torch.complex128 if wanted.is_complex() else torch.float64
        got, wanted = got.detach().to(wide), wanted.detach().to(wide)
    if torch.equal(got, wanted):
        return None
    if wanted.is_floating_point() or wanted.is_complex():
        rtol, atol = tolerance, tolerance * _scale(wanted)
    try:
        torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None
