"""One model in one mode under one vmap."""

import contextlib
import random
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch.func import functional_call, grad

import batchrules
from batchrules._torch import dispatcher

# Larger weights stay frozen, or their gradients for a whole batch would fill the memory.
LARGEST_WEIGHT = 20_000
TOLERANCE = {torch.float64: 1e-5, torch.float32: 1e-3}


class Outcome(NamedTuple):
    # "batched", "looped", "raised" or "wrong".
    verdict: str
    runs: int = 0
    detail: str = ""


class Program:
    """The same model, weights and batch each time that it is built."""

    def __init__(self, case, is_training, count):
        torch.manual_seed(0)
        self.model = case.build().to(case.dtype).train(is_training).requires_grad_(False)
        self.weights = {}
        for name, weight in self.model.named_parameters():
            # Many start at zero, which would hide the gradients of all before them.
            weight.add_(torch.randn_like(weight), alpha=0.02)
            if weight.numel() <= LARGEST_WEIGHT:
                self.weights[name] = weight.detach()
        batch = case.inputs(count).items()
        self.batch = {k: x.to(case.dtype) if x.is_floating_point() else x for k, x in batch}
        self.count, self.runs = count, 0

    def loss(self, weights, sample):
        self.runs += 1
        np.random.seed(0)  # Some audio models draw their masks there.
        random.seed(0)
        args = tuple(x[None] for key, x in sample.items() if isinstance(key, int))
        kwargs = {key: x[None] for key, x in sample.items() if isinstance(key, str)}
        output = functional_call(self.model, weights, args, kwargs)
        return output.sin().sum() if torch.is_tensor(output) else output.loss

    def looped(self):
        """Every sample draws the same numbers, as under ``randomness="same"``."""
        rows = []
        for row in range(self.count):
            torch.manual_seed(1)
            weights = {name: w.detach().requires_grad_() for name, w in self.weights.items()}
            loss = self.loss(weights, {key: x[row] for key, x in self.batch.items()})
            rows.append(torch.autograd.grad(loss, list(weights.values()), materialize_grads=True))
        grads = dict(zip(self.weights, map(torch.stack, zip(*rows, strict=True)), strict=True))
        return grads, dict(self.model.named_buffers())

    def mapped(self, vmap, randomness):
        torch.manual_seed(1)
        grads = vmap(grad(self.loss), (None, 0), randomness=randomness)(self.weights, self.batch)
        return grads, dict(self.model.named_buffers())


def reference(case, is_training, count):
    program = Program(case, is_training, count)
    for module in program.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_hook(_tidy_gradient)
    return program.looped()


def _tidy_gradient(module, args, output):
    """On a batch of one, eager batch norm misreads a gradient with an odd stride for the batch.
    XCiT meets that, and finite differences side with vmap."""
    if output.requires_grad:
        output.register_hook(lambda g: g.clone(memory_format=torch.contiguous_format))


def judge(case, is_training, count, vmap, expected):
    """Values are compared with the same draws for all samples. In training, the runs are counted
    with different draws too, which is how people train."""
    worst = Outcome("batched")
    for randomness in ("same", "different") if is_training else ("error",):
        outcome, found = _attempt(lambda: Program(case, is_training, count), vmap, randomness)
        if found is None:
            return outcome
        wanted = found if randomness == "different" else expected  # Then it need only be finite.
        if problem := _difference(found, wanted, TOLERANCE[case.dtype]):
            return Outcome("wrong", outcome.runs, problem)
        worst = max(worst, outcome)
    return worst


def _attempt(build, vmap, randomness):
    looped_in = ""
    for context in (dispatcher.fallback_disabled, contextlib.nullcontext):
        program = build()
        with context(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", batchrules.LoopWarning)
            try:
                found = program.mapped(vmap, randomness)
            except Exception as error:
                looped_in = str(error).strip().partition("\n")[0]
                continue
        loops = [str(w.message) for w in caught if w.category is batchrules.LoopWarning]
        if program.runs >= max(program.count / 2, 8):
            loops.append("too many runs")
        detail = looped_in or "".join(loops[:1])
        return Outcome("looped" if detail else "batched", program.runs, detail), found
    return Outcome("raised", 0, looped_in), None


def _difference(found, expected, tolerance):
    """Errors count against a tensor's largest entry. A gradient that is all rounding, such as a
    bias's before a norm, counts against a hundredth of the largest of all."""
    for ours, theirs in zip(found, expected, strict=True):
        sizes = {name: x.double().abs().max() for name, x in theirs.items() if x.numel()}
        for name, size in sizes.items():
            error = (ours[name].double() - theirs[name].double()).abs().max()
            if not error <= tolerance * max(size, max(sizes.values()) / 100):
                return f"{name} is off by {error:.2g}, with entries up to {size:.2g}"
    return None
