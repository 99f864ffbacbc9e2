"""The sweep behind the choice of method for a convolution's per-sample weight gradient."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from batchrules import Batched
from batchrules.rules.conv.convolution import Window, by_patches, by_shifts, choose
from tools.benchmark.measure import Contender, race
from tools.benchmark.table import Row, chosen, ratio

_BATCH = 32
# Input channels, output channels, the image's side, the kernel's side, stride.
_SHAPES = [
    *[(1, 10, 28, 5, 2), (3, 8, 32, 3, 1), (3, 16, 32, 3, 1), (3, 64, 64, 7, 2), (3, 64, 32, 8, 8)],
    *[(16, 4, 32, 3, 1), (12, 20, 16, 3, 1), (8, 8, 16, 3, 1), (16, 32, 16, 3, 1)],
    *[(64, 64, 16, 3, 1), (32, 64, 16, 3, 2), (32, 64, 8, 3, 1), (128, 128, 4, 3, 1)],
    *[(64, 29, 8, 1, 1), (64, 128, 16, 1, 1)],
]


def sweep(pattern: str) -> Iterator[Row]:
    """Stock's time over that of each method for a convolution's per-sample weight gradient."""
    shapes = {"{} to {}, {}², kernel {}, stride {}".format(*shape): shape for shape in _SHAPES}
    for name in chosen(shapes, pattern):
        row = {"channels, image, window": name}
        for dtype in (torch.float32, torch.float64):
            gains = _gains(dtype, *shapes[name])
            row |= {f"{method}, {dtype.itemsize * 8} bit": gain for method, gain in gains.items()}
        yield row


def _gains(dtype: torch.dtype, inputs: int, outputs: int, side: int, size: int, step: int) -> Row:
    window = Window([size] * 2, [step] * 2, [size // 2 * (size % 2)] * 2, [1, 1])
    x = torch.randn(_BATCH, 1, inputs, side, side, dtype=dtype)
    weight = torch.randn(outputs, inputs, size, size, dtype=dtype)
    grad = F.conv2d(x[:, 0], weight, None, *window[1:]).unsqueeze(1)

    def stock(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.grad.conv2d_weight(x, weight.shape, grad, *window[1:])

    methods = {"patches": by_patches} | ({"shifts": by_shifts} if step == 1 else {})
    contenders = {n: Contender(lambda m=m: m(grad, x, window)) for n, m in methods.items()}
    times = race({"stock": Contender(lambda: torch.func.vmap(stock)(grad, x)), **contenders}, 0.02)
    choice = choose(Batched(grad), Batched(x), Batched(weight, None), window)
    gains = {name: ratio(times["stock"] / times[name]) for name in methods}
    return {name: f"**{g}**" if methods[name] is choice else g for name, g in gains.items()}
