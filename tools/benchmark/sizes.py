"""The rules that leave small calls to PyTorch: what they gain on either side of that line."""

import collections
import random
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from tools.benchmark.measure import Contender, race
from tools.benchmark.sweeps import between
from tools.benchmark.table import Row, chosen, ratio
from tools.benchmark.workloads.base import per_sample_grads
from tools.served import served
from tools.sizes import goes_by_size, sizes_ignored

_SHAPES = 60
_MOST_ELEMENTS = 1 << 21
_SECONDS_PER_TURN = 0.01

# A layer, and the shape of one sample.
Layer = tuple[nn.Module, tuple[int, ...]]


def sizes(pattern: str) -> Iterator[Row]:
    """Stock's time over ours for one layer's per-sample gradients, on random shapes."""
    for name in chosen(_LAYERS, pattern):
        draw, gains = random.Random(0), collections.defaultdict(list)
        while sum(map(len, gains.values())) < _SHAPES:
            layer, shape = _LAYERS[name](draw)
            batch = between(draw, 2, 8)
            largest = max(torch.Size(shape).numel(), *map(Tensor.numel, layer.parameters()))
            if batch * largest > _MOST_ELEMENTS:
                continue
            job = per_sample_grads(layer, _loss, torch.randn(batch, *shape))
            always = Contender(job.vmapped, with_rules=True, context=sizes_ignored)
            if _reaches_a_rule(always):
                ours = Contender(job.vmapped, with_rules=True)
                times = race({"stock": Contender(job.vmapped), "ours": ours}, _SECONDS_PER_TURN)
                gains[_reaches_a_rule(ours)].append(times["stock"] / times["ours"])
        yield {"layer": name, "left to PyTorch": _range(gains[False]), "taken": _range(gains[True])}


def _loss(net: Callable[..., Tensor], x: Tensor) -> Tensor:
    return net(x).square().mean()


def _reaches_a_rule(contender: Contender) -> bool:
    with contender.turn(), served() as entries:
        contender.run()
    return any(map(goes_by_size, entries))


def _range(gains: list[float]) -> str:
    if not gains:
        return "0"
    mean, least, most = (ratio(of(gains)) for of in (statistics.geometric_mean, min, max))
    return f"{len(gains)}: {mean} ({least} to {most})"


class _Gain(nn.Module):
    """Gives the next layer's input a gradient, by ops that have no rule of ours."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * x


def _linear(draw: random.Random) -> Layer:
    inputs = between(draw, 1, 9)
    return nn.Linear(inputs, between(draw, 1, 9)), (inputs,)


def _convolution(draw: random.Random) -> Layer:
    inputs, side = between(draw, 0, 6), between(draw, 3, 6)
    return nn.Conv2d(inputs, between(draw, 2, 6), draw.choice([1, 3, 3, 5])), (inputs, side, side)


def _group_norm(draw: random.Random) -> Layer:
    channels, side = 4 * between(draw, 0, 4), between(draw, 2, 6)
    return nn.Sequential(_Gain(), nn.GroupNorm(4, channels)), (channels, side, side)


def _layer_norm(draw: random.Random) -> Layer:
    width = between(draw, 4, 10)
    return nn.Sequential(_Gain(), nn.LayerNorm(width)), (between(draw, 0, 8), width)


_LAYERS: dict[str, Callable[[random.Random], Layer]] = {
    "Linear": _linear,
    "Conv2d": _convolution,
    "GroupNorm": _group_norm,
    "LayerNorm": _layer_norm,
}
