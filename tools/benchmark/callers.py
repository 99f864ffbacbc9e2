"""The older vmap, sparse matrices and torchvision's ops, against a loop in plain autograd."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.functional import hessian, jacobian
from torch.func import grad, jacrev, vmap

from tools.benchmark.measure import Contender, race
from tools.benchmark.table import Row, chosen, ratio


class Job(NamedTuple):
    looped: Callable[[], Any]
    batched: Callable[[], Any]


def callers(pattern: str) -> Iterator[Row]:
    """Vectorized Jacobians, sparse products and, if it is installed, torchvision."""
    jobs = _JOBS | (_VISION_JOBS if importlib.util.find_spec("torchvision") else {})
    for name in chosen(jobs, pattern):
        torch.manual_seed(0)
        job = jobs[name]()
        loop, stock = Contender(job.looped), Contender(job.batched)
        ours = Contender(job.batched, with_rules=True)
        with loop.turn():
            expected = job.looped()
        if fault := ours.fault(expected):
            raise AssertionError(f"{name} with batchrules: {fault}")
        fault = stock.fault(expected)
        times = race({"loop": loop, "ours": ours, **({} if fault else {"stock": stock})})
        yield {
            "job": name,
            "ours, ms": f"{times['ours'] * 1e3:.2f}",
            "loop / ours": ratio(times["loop"] / times["ours"]),
            "stock / ours": fault or ratio(times["stock"] / times["ours"]),
        }


def _vectorized(derivative: Callable[..., Any], function: Any, x: Tensor, **options: str) -> Job:
    call = functools.partial(derivative, function, x)
    return Job(call, functools.partial(call, vectorize=True, **options))


def _per_sample(loss: Callable[..., Tensor], weights: list[Tensor], *data: Tensor) -> Job:
    leaves = [weight.clone().requires_grad_() for weight in weights]

    def looped() -> list[Tensor]:
        samples = zip(*data, strict=True)
        rows = [torch.autograd.grad(loss(leaves, *sample), leaves) for sample in samples]
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    return Job(looped, lambda: vmap(grad(loss), (None, *[0] * len(data)))(weights, *data))


def _lstm() -> Job:
    lstm = nn.LSTM(8, 32)
    return _vectorized(jacobian, lambda x: lstm(x)[0][-4:], torch.randn(20, 8))


def _cnn() -> Job:
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3), nn.GELU()
    return _vectorized(jacobian, nn.Sequential(*layers), torch.randn(1, 3, 16, 16))


def _mlp() -> nn.Module:
    layers = nn.Linear(64, 64), nn.Softplus(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 64)
    return nn.Sequential(*layers)


def _pair_potential() -> Job:
    first, second = torch.triu_indices(20, 20, 1)

    def energy(atoms: Tensor) -> Tensor:
        distances = (atoms[first] - atoms[second]).norm(dim=-1)
        return (1 - torch.exp(1 - distances)).square().sum()

    return _vectorized(hessian, energy, torch.randn(20, 3))


def _graph_network(layout: torch.layout) -> Job:
    """128 signals on one graph of 200 nodes."""
    edges = ((torch.rand(200, 200) < 0.025) / 5).to_sparse(layout=layout)

    def loss(weights: list[Tensor], x: Tensor) -> Tensor:
        for weight in weights:
            x = torch.tanh(edges @ (x @ weight))
        return x.mean(0).square().sum()

    return _per_sample(loss, list(torch.randn(2, 8, 8) / 3), torch.randn(128, 200, 8))


def _diffusion() -> Job:
    """The Jacobian of ten steps of reaction and diffusion on 16 x 16 cells."""
    line = torch.diag(torch.ones(15), 1) + torch.diag(torch.ones(15), -1) - 2 * torch.eye(16)
    laplacian = (torch.kron(line, torch.eye(16)) + torch.kron(torch.eye(16), line)).to_sparse_csr()

    def solve(u: Tensor) -> Tensor:
        for _ in range(10):
            u = u + 0.1 * (laplacian @ u + u * (1 - u))
        return u

    start = torch.rand(256)
    return Job(lambda: jacobian(solve, start), lambda: jacrev(solve)(start))


def _deformable() -> Job:
    from torchvision.ops import deform_conv2d

    def loss(weights: list[Tensor], x: Tensor) -> Tensor:
        offsets = F.conv2d(x, weights[0], padding=1)
        return deform_conv2d(x, offsets, weights[1], padding=1).square().mean()

    weights = [torch.randn(18, 16, 3, 3) / 20, torch.randn(16, 16, 3, 3) / 12]
    return _per_sample(loss, weights, torch.randn(32, 1, 16, 14, 14))


def _box_head(name: str, channels: int) -> Job:
    """Four boxes on each of 64 feature maps, pooled to 3 x 3 bins and classified."""
    import torchvision

    pool = getattr(torchvision.ops, name)

    def loss(weights: list[Tensor], x: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        pooled = pool(F.conv2d(x, weights[0]).relu(), [boxes], 3)
        return F.cross_entropy(pooled.flatten(1) @ weights[1], labels)

    features = channels if name.startswith("ps_") else channels * 9
    weights = [torch.randn(channels, 8, 1, 1) / 3, torch.randn(features, 5) / 8]
    corners = torch.rand(64, 4, 2) * 7
    boxes = torch.cat([corners, corners + 2 + torch.rand(64, 4, 2) * 4], -1)
    return _per_sample(
        loss, weights, torch.randn(64, 1, 8, 14, 14), boxes, torch.randint(5, (64, 4))
    )


_JOBS: dict[str, Callable[[], Job]] = {
    "vectorized Jacobian, LSTM": _lstm,
    "vectorized Jacobian, CNN": _cnn,
    "vectorized Jacobian, MLP": lambda: _vectorized(jacobian, _mlp(), torch.randn(64)),
    "the same in forward mode": lambda: _vectorized(
        jacobian, _mlp(), torch.randn(64), strategy="forward-mode"
    ),
    "vectorized Hessian, pair potential": _pair_potential,
    "graph network, COO": lambda: _graph_network(torch.sparse_coo),
    "graph network, CSR": lambda: _graph_network(torch.sparse_csr),
    "jacrev of a PDE solver, CSR": _diffusion,
}
_VISION_JOBS: dict[str, Callable[[], Job]] = {
    "deform_conv2d": _deformable,
    "roi_align": lambda: _box_head("roi_align", 16),
    "roi_pool": lambda: _box_head("roi_pool", 16),
    "ps_roi_align": lambda: _box_head("ps_roi_align", 45),
    "ps_roi_pool": lambda: _box_head("ps_roi_pool", 45),
}
