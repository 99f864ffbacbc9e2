"""Every module of PyTorch's own database, in training and in eval mode."""

import functools
import os
import random

import pytest
import torch
from torch.func import functional_call, grad, vmap
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map

import batchrules
from batchrules.testing.checks import check_nested
from batchrules.testing.slices import distinct_slices
from tests.models.helpers import plain_grad, score, stacked_variants, weights
from tools import device
from tools.rule_examples import Call

pytestmark = pytest.mark.filterwarnings("ignore")

B = 3
MOST_SAMPLES = None if os.environ.get("BATCHRULES_ALL_SAMPLES") else 4


class Case:
    """One sample of the database, as a function of the module's state and its input tensors."""

    def __init__(self, info, sample, training):
        made, given = sample.constructor_input, sample.forward_input
        self.module = info.module_cls(*made.args, **made.kwargs).double().train(training)
        self.description = f"{self.module} {sample.desc}"
        self.arguments = Call(lambda *args, **kwargs: (args, kwargs), *given.args, **given.kwargs)
        self.tensors = [x.detach() for x in self.arguments.tensors]
        before = device.random_state()
        self.outputs({}, {}, self.tensors)
        self.is_random = not torch.equal(before, device.random_state())

    def batch(self):
        versions = distinct_slices(lambda *xs: self.outputs({}, {}, xs), self.tensors, B)
        return [torch.stack(slices) for slices in versions]

    def outputs(self, params, buffers, tensors):
        args, kwargs = self.arguments.on(*(x.clone() for x in tensors))
        result = functional_call(self.module, (params, buffers), args, kwargs)
        return [x for x in tree_leaves(result) if x is not None]

    def gradients(self, differentiate, params, buffers, tensors):
        """By the parameters, and by the inputs that the database marks."""

        def loss(variables, buffers):
            params, marked = variables
            inputs = [marked.get(i, x) for i, x in enumerate(tensors)]
            return score(self.outputs(params, buffers, inputs))

        given = self.arguments.tensors
        marked = {i: x for i, x in enumerate(tensors) if given[i].requires_grad}
        return differentiate(loss)((params, marked), buffers)

    def check(self, fn, reference, params, tensors, params_dim, tensors_dim):
        """In training mode, where a module may update its buffers, each slice has its own."""
        buffers, buffers_dim = dict(self.module.named_buffers()), params_dim
        if self.module.training or params_dim is not None:
            buffers, buffers_dim = tree_map(lambda x: torch.stack([x] * B), buffers), 0
        args, in_dims = (params, buffers, tensors), (params_dim, buffers_dim, tensors_dim)
        if not self.is_random:
            check_nested(fn, args, [in_dims], name=self.description, reference=reference)
            return
        sides = vmap(fn, in_dims, randomness="different"), batchrules.loop(reference, in_dims)
        got, expected = (tree_map(lambda x: (x.shape, x.dtype), side(*args)) for side in sides)
        assert got == expected, self.description

    def check_outputs(self, *args):
        self.check(self.outputs, self.outputs, *args)

    def check_gradients(self, *args):
        self.check(*(functools.partial(self.gradients, d) for d in (grad, plain_grad)), *args)


def forward(case):
    case.check_outputs(weights(case.module), case.batch(), None, 0)


def per_sample_gradients(case):
    case.check_gradients(weights(case.module), case.batch(), None, 0)


def ensemble(case):
    params, _ = stacked_variants(case.module, B)
    if params:
        case.check_outputs(params, case.tensors, 0, None)
        case.check_gradients(tree_map(torch.detach, params), case.tensors, 0, None)


@pytest.mark.parametrize("check", [forward, per_sample_gradients, ensemble])
@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_module(info, check):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        samples = info.module_inputs_func(info, device.name(), torch.float64, True, training)
        # Each check draws other samples, but always the same ones.
        draw = random.Random(f"{info.name} {check.__name__} {training}")
        for sample in draw.sample(samples, min(len(samples), MOST_SAMPLES or len(samples))):
            check(Case(info, sample, training))
