"""Where a rule picks a method by shape: what each pick gains, on shapes drawn at random."""

import collections
import random
import statistics
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torch.nn.functional as F

import batchrules
from batchrules import Batched, native
from batchrules.native import library
from batchrules.rules.conv.convolution import Window, choose
from tools.benchmark import kernels
from tools.benchmark.measure import Contender, race
from tools.benchmark.table import Row, chosen, ratio

_SHAPES = 150
_SECONDS_PER_TURN = 1e-4
_MOST_DRAWS = 1000

# The name of what was picked, then what it replaces and the pick itself. None is no trial.
Trial = tuple[str, Callable[[], object], Callable[[], object]] | None


def convolution(pattern: str) -> Iterator[Row]:
    """Stock's time over the picked method's, for a convolution's per-sample weight gradient."""
    return sweep(_convolution, pattern)


def sampling(pattern: str) -> Iterator[Row]:
    """ATen's time over that of the C++ kernels, for the calls of grid_sample that take them."""
    with batchrules.installed():
        yield from sweep(_sampling, pattern)


def sweep(
    trial_of: Callable[[random.Random], Trial], pattern: str, shapes: int = _SHAPES
) -> Iterator[Row]:
    draw, gains = random.Random(0), collections.defaultdict(list)
    for _ in chosen(map(str, range(shapes)), pattern):
        trial = next(filter(None, (trial_of(draw) for _ in range(_MOST_DRAWS))), None)
        if trial is None:  # Some picks are never made on this CPU.
            break
        name, *runs = trial
        before, picked = (Contender(run) for run in runs)
        times = race({"before": before, "picked": picked}, _SECONDS_PER_TURN)
        gains[name].append(times["before"] / times["picked"])
    for name, found in sorted(gains.items()):
        summary = {"geometric mean": statistics.geometric_mean, "worst": min, "best": max}
        figures = {title: ratio(of(found)) for title, of in summary.items()}
        yield {"pick": name, "shapes": str(len(found)), **figures}


def between(draw: random.Random, low: int, high: int, axes: int = 1) -> int:
    """A side of a cube of 2**low to 2**high elements."""
    return round(2 ** (draw.uniform(low, high) / axes))


def _convolution(draw: random.Random) -> Trial:
    axes, batch = draw.choice([1, 2, 2, 2, 3]), between(draw, 3, 6)
    inputs, outputs = (draw.choice([between(draw, 0, 7), 2 ** draw.randint(3, 7)]) for _ in "io")
    size, step = draw.choice([1, 2, 3, 3, 3, 5, 7]), draw.choice([1, 1, 1, 2])
    side = max(size, between(draw, 4, 12, axes))
    if batch * (side * size) ** axes * inputs * max(outputs, 16) > 6e8:
        return None
    dtype = draw.choice([torch.float32] * 4 + [torch.float64])
    window = Window(*([value] * axes for value in (size, step, size // 2, 1)))
    x = torch.randn(batch, 1, inputs, *[side] * axes, dtype=dtype)
    weight = torch.randn(outputs, inputs, *window.size, dtype=dtype)
    grad = getattr(F, f"conv{axes}d")(x[:, 0], weight, None, *window[1:]).unsqueeze(1)
    method = choose(Batched(grad), Batched(x), Batched(weight, None), window)
    if method is None:
        return None
    of_weight = getattr(torch.nn.grad, f"conv{axes}d_weight")
    stock = torch.func.vmap(lambda grad, x: of_weight(x, weight.shape, grad, *window[1:]))
    name = f"{method.__name__}, {dtype.itemsize * 8} bit"
    return name, lambda: stock(grad, x), lambda: method(grad, x, window)


def _sampling(draw: random.Random) -> Trial:
    axes, batch, channels = draw.choice([2, 2, 2, 3]), between(draw, 3, 7), between(draw, 0, 7)
    pixels, points = between(draw, 6, 14, axes), between(draw, 6, 14, axes)
    if batch * channels * max(pixels, points) ** axes > 4e6:
        return None
    build = draw.choice([kernels.sample, kernels.sample_grid_backward, kernels.sample_backward])
    job = build(batch, channels, (pixels,) * axes, (points,) * axes, draw.random() < 0.5)
    with mock.patch.object(library, "call", wraps=library.call) as calls:
        job.vmapped()
    if not calls.called:
        return None

    def by_aten() -> object:
        with native.disabled():
            return job.vmapped()

    return f"{build.__name__}, {axes}-d", by_aten, job.vmapped
