"""What people do with per-sample gradients, written for stock ``torch.func``."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import grad, jacrev, vmap

from tools.benchmark.gradients import tasks
from tools.benchmark.gradients.tasks import Task, Weights

Run = Callable[[], Any]


def clip_outside(task: Task) -> Run:
    """DP-SGD before the noise, clipping the stacked gradients."""

    def run() -> Weights:
        grads = task.per_sample_grads()
        norms = torch.stack([g.flatten(1).norm(dim=1) for g in grads.values()], 1).norm(dim=1)
        scale = (1 / (norms + 1e-6)).clamp(max=1)
        return {k: torch.einsum("b,b...->...", scale, g) for k, g in grads.items()}

    return run


def clip_inside(task: Task) -> Run:
    """The same, clipping one sample inside the mapped function."""

    def clipped(weights: Weights, x: Tensor, y: Tensor) -> Weights:
        grads = grad(task.loss)(weights, x, y)
        norm = sum(g.pow(2).sum() for g in grads.values()) ** 0.5
        return {k: g / norm.clamp(min=1) for k, g in grads.items()}

    def run() -> Weights:
        grads = vmap(clipped, (None, 0, 0))(task.weights, task.x, task.y)
        return {k: g.sum(0) for k, g in grads.items()}

    return run


def influence(task: Task) -> Run:
    """Each sample's gradient against one fixed direction."""
    direction = {k: torch.randn_like(w).flatten() for k, w in task.weights.items()}
    return lambda: sum(g.flatten(1) @ direction[k] for k, g in task.per_sample_grads().items())


def gram(task: Task) -> Run:
    """All inner products of the samples' gradients, from one flat matrix."""

    def run() -> Tensor:
        flat = torch.cat([g.flatten(1) for g in task.per_sample_grads().values()], 1)
        return flat @ flat.T

    return run


def fisher_diagonal(task: Task) -> Run:
    return lambda: {k: (g**2).mean(0) for k, g in task.per_sample_grads().items()}


def tangent_kernel(task: Task) -> Run:
    """The empirical NTK, as a contraction of Jacobians: two batch levels."""
    jacobian = jacrev(lambda weights, x: task.scores(weights, x)[0])

    def run() -> Tensor:
        flat = [j.flatten(2) for j in vmap(jacobian, (None, 0))(task.weights, task.x).values()]
        return sum(torch.einsum("naf,mbf->nmab", j, j) for j in flat)

    return run


def largest_entries(task: Task) -> Run:
    """It needs every entry, so the factors are of no use."""
    return lambda: {k: g.amax(0) for k, g in task.per_sample_grads().items()}


class Job(NamedTuple):
    work: Callable[[Task], Run]
    task: Callable[[], Task]


JOBS = {
    "clip_mlp": Job(clip_outside, tasks.mlp),
    "clip_resnet18": Job(clip_outside, tasks.resnet18),
    "clip_distilbert": Job(clip_outside, tasks.distilbert),
    "clip_distilgpt2": Job(clip_inside, tasks.distilgpt2),
    "clip_lstm": Job(clip_inside, tasks.lstm),
    "influence_distilbert": Job(influence, tasks.distilbert),
    "gram_resnet18": Job(gram, tasks.resnet18),
    "fisher_mlp": Job(fisher_diagonal, tasks.mlp),
    "tangent_kernel_mlp": Job(tangent_kernel, lambda: tasks.mlp(32)),
}
MODELS = {
    task.__name__: task
    for task in (tasks.mlp, tasks.resnet18, tasks.distilbert, tasks.distilgpt2, tasks.lstm)
}
