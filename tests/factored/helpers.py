"""Gradients two ways: factored, and from a loop of plain autograd."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F
from torch.func import grad, vmap

import batchrules
from batchrules.factored import memory

BATCH, ROWS, COLUMNS = 4, 12, 18


def by_loop(loss, weights, *data):
    leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    grads = [
        torch.autograd.grad(loss(leaves, *sample), list(leaves.values()), materialize_grads=True)
        for sample in zip(*data, strict=True)
    ]
    return dict(zip(leaves, map(torch.stack, zip(*grads, strict=True)), strict=True))


def by_factors(loss, weights, *data, **options):
    with batchrules.factored():
        return vmap(grad(loss), (None, *[0] * len(data)), **options)(weights, *data)


def is_factored(tensor):
    return memory.is_hollow(tensor)


@contextlib.contextmanager
def made_dense():
    """Yields the list of what made entries be written out, with their bytes."""
    events = []
    with mock.patch.object(memory, "report", lambda cause, size, _: events.append((cause, size))):
        yield events


def small_model(dtype=torch.float64, batch=BATCH, positions=2):
    """A loss, weights and data. There is a weight for each kind of term, and all have one size."""

    def loss(weights, ids, x):
        hidden = F.embedding(ids, weights["table"]) + F.embedding(ids.flip(0), weights["tied"])
        out = F.linear(hidden.tanh() + x, weights["linear"], weights["bias"]).sin()
        out = out + F.linear(hidden.cos(), weights["tied"])
        out = (out @ weights["flipped"].T).sum(0).tanh()
        kernel = weights["grouped"]
        row = F.conv1d(out.view(1, 6, 3)[..., :positions], weights["windows"], padding=1)
        out = out + row.sin().sum()
        return out.square().sum() + F.conv1d(out[None, :, None], kernel, groups=2).sin().sum()

    shapes = dict.fromkeys(("linear", "table", "tied"), (ROWS, COLUMNS))
    shapes |= {
        "flipped": (COLUMNS, ROWS),
        "grouped": (24, 9, 1),
        "windows": (12, 6, 3),
        "bias": (ROWS,),
    }
    weights = {name: torch.randn(shape, dtype=dtype) / 4 for name, shape in shapes.items()}
    ids = torch.randint(ROWS, (batch, positions))
    return loss, weights, ids, torch.randn(batch, positions, COLUMNS, dtype=dtype)


def both_ways(**options):
    model = small_model(**options)
    return by_factors(*model), by_loop(*model)
