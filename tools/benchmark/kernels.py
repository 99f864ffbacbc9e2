"""The C++ kernels against ATen's, which serve both stock vmap and the Python rules."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, jacrev

from batchrules import native
from batchrules.authoring import aten
from tools.benchmark.jobs import contenders_for
from tools.benchmark.measure import Contender, race
from tools.benchmark.table import Row, chosen, ratio
from tools.benchmark.workloads import Workload
from tools.benchmark.workloads.base import per_sample_grads

# Batch size, rows of x1, rows of the shared x2, features.
_POINT_SETS = [(64, 16, 512, 64), (32, 256, 256, 3)]
_FEW_QUERIES = (256, 1, 1000, 64)
# Batch size, points, features.
_CLOUDS = [(512, 24, 8), (16, 128, 128)]
# Batch size, channels, pixels, points, and whether the slices share the image.
_VOLUMES = [(16, 4, (32, 32, 32), (32, 32, 32), False), (64, 1, (64, 64, 64), (8, 16, 16), True)]
_DIGITS = (256, 1, (28, 28), (28, 28), False)
_FEATURE_MAPS = (32, 32, (32, 32), (32, 32), False)
_FEATURE_PLANE = (256, 32, (64, 64), (8, 16), True)
# Batch size, values.
_ROWS = (1024, 512)
# Batch size, steps, features.
_SEQUENCES = (48, 100, 48)
# Batch size, rows, columns.
_STACKS = (128, 256, 64)
# Batch size, channels, rows, columns.
_IMAGES = (128, 3, 64, 64)
# Batch size, heads, tokens, features.
_TOKENS = (128, 4, 64, 32)


def kernels(pattern: str) -> Iterator[Row]:
    """The C++ kernels in float32: each op by itself, and whole per-sample gradients."""
    if not native.serves(torch.empty(0)):
        raise SystemExit(f"There are no kernels to time here. In use: {native.status()}")
    builders = dict(jobs())
    for name in chosen(builders, pattern):
        torch.manual_seed(0)
        job = builders[name]()
        contenders, fault = contenders_for(job)
        del contenders["loop"]
        contenders["ATen"] = Contender(job.vmapped, with_rules=True, context=native.disabled)
        times = race(contenders)
        yield {
            "op and shape": name,
            "C++, ms": f"{times['ours'] * 1e3:.2f}",
            "Python rule / C++": ratio(times["ATen"] / times["ours"]),
            "stock / C++": fault or ratio(times["stock"] / times["ours"]),
        }


def jobs() -> Iterator[tuple[str, Callable[[], Workload]]]:
    def job(build: Callable[..., Workload], shape: str, *args: object) -> tuple[str, Callable]:
        return f"{build.__name__} {shape}", functools.partial(build, *args)

    distances = {
        cdist: ([*_POINT_SETS, _FEW_QUERIES], (1.0, 2.0, 2.5)),
        cdist_backward: (_POINT_SETS, (1.0, 2.0, 2.5)),
        cdist_grad: (_POINT_SETS, (1.0, 3.0)),
        pdist: (_CLOUDS, (2.0, 2.5)),
        pdist_backward: (_CLOUDS, (2.0, 2.5)),
    }
    for build, (shapes, norms) in distances.items():
        for sizes, p in itertools.product(shapes, norms):
            yield job(build, f"p={p:g} {sizes}", p, *sizes)
    samplings = {
        sample: [*_VOLUMES, _FEATURE_PLANE],
        sample_grid_backward: [*_VOLUMES, _FEATURE_PLANE],
        sample_image_backward: [_VOLUMES[0], _DIGITS, _FEATURE_MAPS],
        sample_backward: [_VOLUMES[0], _FEATURE_MAPS],
        sample_grad: [_VOLUMES[0]],
    }
    for build, served in samplings.items():
        for batch, channels, pixels, points, is_shared in served:
            image = f"{'shared ' * is_shared}{(channels, *pixels)}"
            sizes = (batch, channels, pixels, points, is_shared)
            yield job(build, f"B={batch}, {image} at {points}", *sizes)
    for build in (bincount, histc, quantile):
        yield job(build, str(_ROWS), *_ROWS)
    others = {
        cdist_by_product: _POINT_SETS[0],
        cdist_by_product_grad: _POINT_SETS[0],
        gru_grad: _SEQUENCES,
        lstm_grad: _SEQUENCES,
        warp_jacobian: (16, 24),
        unfold_backward: (256, 16, 1024),
        max_of_rows: _STACKS,
        max_of_columns: _STACKS,
        index_add: _STACKS,
        convolution_grad: _IMAGES,
        average_pooling_grad: _IMAGES,
        attention_grad: _TOKENS,
    }
    for build, sizes in others.items():
        yield job(build, str(sizes), *sizes)


def _direct(x1, x2, p):
    return torch.cdist(x1, x2, p, compute_mode="donot_use_mm_for_euclid_dist")


def cdist(p, batch, rows, others, features):
    args = torch.randn(batch, rows, features), torch.randn(others, features)
    return Workload(lambda x1, x2: _direct(x1, x2, p), args, (0, None))


def cdist_backward(p, *sizes):
    x1, x2 = cdist(p, *sizes).args
    dist = _direct(x1, x2, p)
    args = torch.randn_like(dist), x1, x2, p, dist
    return Workload(aten._cdist_backward, args, (0, 0, None, None, 0))


def cdist_grad(p, *sizes):
    forward = cdist(p, *sizes)
    return Workload(grad(lambda *xs: forward.fn(*xs).sum()), forward.args, forward.in_dims)


def cdist_by_product(*sizes):
    return Workload(torch.cdist, cdist(2.0, *sizes).args, (0, None))


def cdist_by_product_grad(*sizes):
    return Workload(grad(lambda *xs: torch.cdist(*xs).sum()), cdist(2.0, *sizes).args, (0, None))


def pdist(p, *sizes):
    return Workload(lambda x: F.pdist(x, p), (torch.randn(sizes),), (0,))


def pdist_backward(p, *sizes):
    forward = pdist(p, *sizes)
    dist = forward.looped()
    args = torch.randn_like(dist), *forward.args, p, dist
    return Workload(aten._pdist_backward, args, (0, 0, None, 0))


def sample(batch, channels, pixels, points, is_shared):
    image = torch.randn(*(() if is_shared else (batch,)), 1, channels, *pixels)
    grid = torch.rand(batch, 1, *points, len(points)) * 2.1 - 1.05
    function = functools.partial(F.grid_sample, align_corners=False)
    return Workload(function, (image, grid), (None if is_shared else 0, 0))


def sample_backward(*sizes, wanted=(True, True)):
    forward = sample(*sizes)
    image, grid = forward.args
    op = aten.grid_sampler_2d_backward if grid.size(-1) == 2 else aten.grid_sampler_3d_backward

    def backward(*tensors):
        return list(itertools.compress(op(*tensors, 0, 0, False, wanted), wanted))

    args = torch.randn_like(forward.looped()), image, grid
    return Workload(backward, args, (0, *forward.in_dims))


def sample_image_backward(*sizes):
    return sample_backward(*sizes, wanted=(True, False))


def sample_grid_backward(*sizes):
    return sample_backward(*sizes, wanted=(False, True))


def sample_grad(*sizes):
    """With respect to both the image and the grid."""
    forward = sample(*sizes)
    both = grad(lambda *xs: forward.fn(*xs).square().sum(), argnums=(0, 1))
    return Workload(both, forward.args, forward.in_dims)


def warp_jacobian(batch, side):
    image = torch.randn(1, 1, 4 * side, 4 * side)

    def warp(theta):
        grid = F.affine_grid(theta, [1, 1, side, side], align_corners=False)
        return F.grid_sample(image, grid, align_corners=False)

    return Workload(jacrev(warp), (torch.randn(batch, 1, 2, 3) / 2,), (0,))


def gru_grad(*sizes, kind=nn.GRU):
    network = kind(sizes[-1], sizes[-1], batch_first=True)
    return per_sample_grads(network, lambda net, x: net(x)[0].sum(), torch.randn(sizes))


def lstm_grad(*sizes):
    return gru_grad(*sizes, kind=nn.LSTM)


def unfold_backward(batch, *shape):
    windows = torch.randn(batch, *shape).unfold(-1, 4, 2).contiguous()
    return Workload(lambda x: aten.unfold_backward(x, shape, 1, 4, 2), (windows,), (0,))


def max_of_rows(*sizes):
    return Workload(lambda x: tuple(x.max(1)), (torch.randn(sizes),), (0,))


def max_of_columns(*sizes):
    return Workload(lambda x: tuple(x.max(0)), (torch.randn(sizes),), (0,))


def index_add(batch, rows, columns):
    x, source = torch.randn(batch, rows // 4, columns), torch.randn(batch, rows, columns)
    args = x, torch.randint(rows // 4, (batch, rows)), source
    return Workload(lambda x, *rest: x.index_add(0, *rest), args, (0, 0, 0))


def convolution_grad(batch, *shape):
    layer = nn.Conv2d(shape[0], 4, 3, padding=1)
    return per_sample_grads(layer, lambda net, x: net(x).sum(), torch.randn(batch, *shape))


def average_pooling_grad(*sizes):
    return Workload(grad(lambda x: F.avg_pool2d(x, 2).sum()), (torch.randn(sizes),), (0,))


def attention_grad(batch, *shape):
    of_sum = grad(lambda *xs: F.scaled_dot_product_attention(*xs).sum(), (0, 1, 2))
    return Workload(of_sum, tuple(torch.randn(3, batch, 1, *shape)), (0, 0, 0))


def bincount(*sizes):
    return Workload(lambda x: x.bincount(minlength=100), (torch.randint(100, sizes),), (0,))


def histc(*sizes):
    return Workload(lambda x: x.histc(16, -3, 3), (torch.randn(sizes),), (0,))


def quantile(*sizes):
    return Workload(lambda x: x.quantile(0.3), (torch.randn(sizes),), (0,))
