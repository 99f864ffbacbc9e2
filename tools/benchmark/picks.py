"""Where a rule picks a C++ kernel: what that gains over the Python rule, on random shapes."""

import functools
import random
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacrev

import batchrules
from batchrules import native
from batchrules.authoring import aten
from batchrules.native import library
from tools.benchmark.sweeps import Trial, between, sweep
from tools.benchmark.table import Row, chosen
from tools.benchmark.workloads import Workload
from tools.benchmark.workloads.base import per_sample_grads

_SHAPES = 40
_MOST_ELEMENTS, _MOST_PRODUCTS = 4e6, 1e9


def picks(pattern: str) -> Iterator[Row]:
    """The Python rule's time over that of the C++ kernel, on the random shapes that take one."""
    with batchrules.installed():
        for kernel in chosen(_JOBS, pattern):
            yield from sweep(functools.partial(_trial, kernel), "", _SHAPES)


def _trial(kernel: str, draw: random.Random) -> Trial:
    job = _JOBS[kernel](draw)
    if job is None:
        return None
    with mock.patch.object(library, "call", wraps=library.call) as calls:
        job.vmapped()
    if not calls.called:
        return None

    def in_python() -> object:
        with native.disabled():
            return job.vmapped()

    return kernel, in_python, job.vmapped


def _recurrent(draw: random.Random) -> Workload | None:
    batch, steps, inputs, units = (
        between(draw, *bits) for bits in ((0, 7), (1, 6), (2, 8), (2, 10))
    )
    sequences = draw.choice([1, 1, between(draw, 1, 5)])
    weights = 4 * units * (units + inputs)
    if batch * weights > 4 * _MOST_ELEMENTS or batch * sequences * steps * weights > _MOST_PRODUCTS:
        return None
    model = draw.choice([nn.LSTM, nn.GRU, nn.RNN])(inputs, units)
    x = torch.randn(batch, steps, sequences, inputs)
    job = per_sample_grads(model, lambda net, x: net(x[0])[0].sum(), x)
    if draw.random() < 0.6:
        return job
    ensemble = {name: torch.stack([weight] * batch) for name, weight in job.args[0].items()}
    return Workload(lambda p, x: functional_call(model, p, x)[0], (ensemble, x), (0, 0))


def _euclidean(draw: random.Random) -> Workload | None:
    batch, rows, others, features = (between(draw, *b) for b in ((1, 8), (0, 9), (0, 11), (1, 9)))
    sizes = rows * others, rows * features, others * features
    if max(rows, others) <= 25 or batch * max(sizes) > _MOST_ELEMENTS:
        return None
    dim = draw.choice([0, None])
    args = torch.randn(batch, rows, features), torch.randn(*[batch] * (dim == 0), others, features)
    of_sum = grad(lambda *xs: torch.cdist(*xs).square().sum(), draw.choice([0, 1, (0, 1)]))
    return Workload(draw.choice([torch.cdist, of_sum, of_sum]), args, (0, dim))


def _warp_jacobian(draw: random.Random) -> Workload | None:
    axes, batch, channels = draw.choice([2, 2, 3]), between(draw, 0, 5), between(draw, 0, 3)
    size = [1, channels, *[between(draw, 3, 10, axes)] * axes]
    if batch * torch.Size(size).numel() ** 2 > _MOST_ELEMENTS:
        return None
    image = torch.randn(1, channels, *[between(draw, 6, 14, axes)] * axes)

    def warp(theta: torch.Tensor) -> torch.Tensor:
        return F.grid_sample(image, F.affine_grid(theta, size, False), align_corners=False)

    return Workload(jacrev(warp), (torch.randn(batch, 1, axes, axes + 1) / 2,), (0,))


def _image_gradient(draw: random.Random) -> Workload | None:
    axes, batch, outputs = draw.choice([1, 2, 2, 2, 3]), between(draw, 3, 8), between(draw, 1, 7)
    size, step = draw.choice([1, 3, 3, 5, 7]), draw.choice([1, 1, 2])
    side = max(size, between(draw, 6, 13, axes))
    if batch * outputs * (side / step) ** axes > _MOST_ELEMENTS:
        return None
    weight = torch.randn(outputs, draw.choice([1, 1, 2, 3, 3]), *[size] * axes)
    x = torch.randn(batch, 1, weight.size(1), *[side] * axes)
    window = [step], [size // 2], [1]
    cotangent = getattr(F, f"conv{axes}d")(x[:, 0], weight, None, *window).unsqueeze(1)
    options = None, *window, False, [0], 1, [True, False, False]
    return Workload(
        lambda *xs: aten.convolution_backward(*xs, weight, *options)[0], (cotangent, x), (0, 0)
    )


def _narrow_convolution(draw: random.Random) -> Workload | None:
    axes, batch = draw.choice([1, 2, 2, 2]), between(draw, 2, 7)
    inputs, outputs = (draw.choice([between(draw, 0, 7), 2 ** draw.randint(0, 6), 3]) for _ in "io")
    size, step = draw.choice([1, 3, 3, 3, 5, 7]), draw.choice([1, 1, 1, 2])
    side = max(size, between(draw, 6, 14, axes))
    pixels = batch * side**axes
    if pixels * max(inputs, outputs) > _MOST_ELEMENTS:
        return None
    if pixels * (size / step) ** axes * inputs * outputs > _MOST_PRODUCTS / 2:
        return None
    window = [step], [draw.choice([0, size // 2])], [1], False, [0], 1
    x, weight = (
        torch.randn(batch, 1, inputs, *[side] * axes),
        torch.randn(outputs, inputs, *[size] * axes),
    )
    forward = Workload(lambda x: aten.convolution(x, weight, None, *window), (x,), (0,))
    wanted = draw.choice([None, [False, True, False], [True, True, False]])

    def backward(cotangent: torch.Tensor, x: torch.Tensor) -> list[torch.Tensor]:
        found = aten.convolution_backward(cotangent, x, weight, None, *window, wanted)
        return [gradient for gradient in found if gradient is not None]

    return Workload(backward, (forward.vmapped(), x), (0, 0)) if wanted else forward


def _average_pooling(draw: random.Random) -> Workload | None:
    batch, channels, blocks = (between(draw, *bits) for bits in ((1, 7), (0, 8), (0, 6)))
    size = draw.choice([2, 2, 2, 3, 4, 8])
    shape = batch, 1, channels, blocks * size, blocks * size
    if torch.Size(shape).numel() > _MOST_ELEMENTS:
        return None
    pool = functools.partial(F.avg_pool2d, kernel_size=size)
    return Workload(draw.choice([pool, grad(lambda x: pool(x).sum())]), (torch.randn(shape),), (0,))


def _attention(draw: random.Random) -> Workload | None:
    batch, heads, length = (between(draw, *bits) for bits in ((0, 7), (0, 4), (2, 8)))
    keys, features = draw.choice([length, length, between(draw, 0, 8)]), 2 ** draw.randint(3, 7)
    if batch * heads * (length + 16) * (keys + 16) * features > _MOST_PRODUCTS / 8:
        return None
    options = draw.choice([{}, {"is_causal": True}, {"attn_mask": torch.rand(1, 1, 1, keys) < 0.9}])
    attend = functools.partial(F.scaled_dot_product_attention, **options)
    args = (torch.randn(batch, 1, n, heads, features).transpose(2, 3) for n in (length, keys, keys))
    of_sum = grad(lambda *xs: attend(*xs).square().sum(), (0, 1, 2))
    return Workload(draw.choice([attend, of_sum]), tuple(args), (0, 0, 0))


def _unfold(draw: random.Random) -> Workload | None:
    shape = [between(draw, 0, 8) for _ in range(draw.randint(2, 4))]
    dim, size = draw.randrange(len(shape) - 1), between(draw, 1, 7)
    step, shape[dim + 1] = between(draw, 0, size.bit_length()), size * between(draw, 0, 6)
    if not 2**12 < torch.Size(shape).numel() * max(size / step, 1) < _MOST_ELEMENTS:
        return None
    windows = torch.randn(torch.empty(shape).unfold(dim + 1, size, step).shape)
    return Workload(lambda x: aten.unfold_backward(x, shape[1:], dim, size, step), (windows,), (0,))


def _copy(draw: random.Random) -> Workload | None:
    shape = [between(draw, 1, draw.choice([3, 8])) for _ in range(draw.randint(3, 6))]
    if torch.Size(shape).numel() > _MOST_ELEMENTS:
        return None
    order = draw.sample(range(len(shape) - 1), len(shape) - 1)
    return Workload(lambda x: x.permute(order).contiguous(), (torch.randn(shape),), (0,))


def _extreme(draw: random.Random) -> Workload | None:
    shape = [between(draw, 1, 10) for _ in range(draw.randint(2, 4))]
    if torch.Size(shape).numel() > _MOST_ELEMENTS:
        return None
    dim = draw.randrange(len(shape) - 1)
    return Workload(lambda x: tuple(x.max(dim)), (torch.randn(shape),), (0,))


def _scatter_rows(draw: random.Random) -> Workload | None:
    batch, rows, count, width = (between(draw, *b) for b in ((1, 8), (2, 10), (2, 11), (4, 9)))
    if batch * max(rows, count) * width > _MOST_ELEMENTS:
        return None
    reduce = draw.choice(["sum", "amax"])

    def scatter(x: torch.Tensor, index: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        return x.scatter_reduce(0, index[:, None].expand_as(source), source, reduce)

    x, source = torch.randn(batch, rows, width), torch.randn(batch, count, width)
    return Workload(scatter, (x, torch.randint(rows, (batch, count)), source), (0, 0, 0))


def _layer_norm(draw: random.Random) -> Workload | None:
    batch, rows, width = (between(draw, *bits) for bits in ((1, 9), (0, 9), (2, 12)))
    if batch * rows * width > _MOST_ELEMENTS:
        return None
    x = torch.randn(batch, rows, width)
    return per_sample_grads(nn.LayerNorm(width), lambda net, x: (net(x) * x).sum(), x)


def _masked(draw: random.Random) -> Workload | None:
    batch, rows, columns = (between(draw, *bits) for bits in ((1, 8), (0, 9), (2, 9)))
    if batch * rows * columns > _MOST_ELEMENTS:
        return None
    x = torch.randn(batch, rows, columns)
    mask = (torch.rand(rows, columns) < draw.random()).expand_as(x).contiguous()
    functions = torch.masked_select, lambda x, m: x.masked_scatter(m, x), lambda _, m: m.nonzero()
    return Workload(draw.choice(functions), (x, mask), (0, 0))


def _search(draw: random.Random) -> Workload | None:
    batch, edges, values = (between(draw, *bits) for bits in ((1, 12), (0, 9), (2, 16)))
    if batch * values > _MOST_ELEMENTS:
        return None
    dtype = draw.choice([torch.float32, torch.float64])
    args = torch.randn(batch, edges, dtype=dtype).sort()[0], torch.randn(batch, values, dtype=dtype)
    return Workload(torch.searchsorted, args, (0, 0))


def _exponential(draw: random.Random) -> Workload | None:
    shape = [between(draw, 1, 10) for _ in range(3)]
    if torch.Size(shape).numel() > _MOST_ELEMENTS:
        return None
    function = draw.choice([torch.exp, torch.tanh, lambda x: x.logsumexp(-1)])
    return Workload(function, (torch.randn(shape),), (0,))


def _softmax(draw: random.Random) -> Workload | None:
    shape = between(draw, 1, 12), between(draw, 0, 9), draw.randint(2, 16)
    if torch.Size(shape).numel() > _MOST_ELEMENTS:
        return None
    normalize = functools.partial(draw.choice([torch.softmax, torch.log_softmax]), dim=-1)
    of_sum = grad(lambda x: (normalize(x) * x).sum())
    return Workload(draw.choice([normalize, of_sum]), (torch.randn(shape),), (0,))


def _prelu(draw: random.Random) -> Workload | None:
    shape = [between(draw, 1, 9) for _ in range(draw.randint(2, 4))]
    if torch.Size(shape).numel() > _MOST_ELEMENTS:
        return None
    model = nn.PReLU(draw.choice([1, shape[1]]))
    return per_sample_grads(model, lambda net, x: (net(x) * x).sum(), torch.randn(shape))


def _doubling(draw: random.Random) -> Workload | None:
    batch, channels, side = (between(draw, *bits) for bits in ((1, 7), (0, 8), (1, 7)))
    if 4 * batch * channels * side**2 > _MOST_ELEMENTS:
        return None
    double = functools.partial(F.interpolate, scale_factor=2)
    of_sum = grad(lambda x: double(x).square().sum())
    x = torch.randn(batch, 1, channels, side, side)
    return Workload(draw.choice([double, of_sum]), (x,), (0,))


_JOBS: dict[str, Callable[[random.Random], Workload | None]] = {
    "recurrent layer": _recurrent,
    "cdist by a product": _euclidean,
    "Jacobian of a warp": _warp_jacobian,
    "gradient of a convolution's image": _image_gradient,
    "narrow convolution": _narrow_convolution,
    "average pooling": _average_pooling,
    "short attention": _attention,
    "unfold_backward": _unfold,
    "copy of small tiles": _copy,
    "max along a dim": _extreme,
    "scatter of rows": _scatter_rows,
    "layer_norm's gradients": _layer_norm,
    "selection by a mask": _masked,
    "search among few edges": _search,
    "softmax of a few classes": _softmax,
    "prelu's gradients": _prelu,
    "doubling an image": _doubling,
    "exp and tanh, on AMD": _exponential,
}
