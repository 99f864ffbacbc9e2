"""Whatever one slice holds, no other slice's result or gradient changes.

Differential privacy relies on this when it clips per-sample gradients.
"""

import contextlib
import math
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchrules.testing.layouts import Layout
from tools.op_info.samples import Sample
from tools.op_info.transforms import VJP_VMAP, VMAP, VMAP_VJP
from tools.op_info.trials import Trial, ways_to_batch
from tools.rule_examples import SMALL, all_examples

pytestmark = pytest.mark.filterwarnings("ignore")

# None stands for other ordinary values.
POISONS = st.sampled_from([math.nan, math.inf, -math.inf, 1e4, None])


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def has_gradient(sample, position):
    sample.differentiable = [position]
    comparison = VMAP_VJP.compare(sample)
    trial = Trial(sample, comparison, ways_to_batch(comparison)[0])
    return comparison.cotangents and not isinstance(trial.in_loop(), Exception)


def dim_0_ways(comparison, shares):
    allowed = {Layout((0.0,)), Layout((None,))} if shares else {Layout((0.0,))}
    return [way for way in ways_to_batch(comparison) if set(way[1]) <= allowed]


def takes_poison(sample, tensor):
    # In eager mode too, a 2-d grid that is not finite crashes the backward of grid_sample.
    is_grid = "grid_sampler" in sample.title and tensor.shape[3:] == (2,)
    # And LAPACK hangs or crashes on such a matrix, which this op hands it unchecked.
    return is_inexact(tensor) and not is_grid and "_linalg_eigvals" not in sample.title


def poisoned(sample, slices, victim, poison, everywhere):
    changed = slices[victim + 3].contiguous().clone()
    if poison is not None and takes_poison(sample, changed):
        changed.view(-1)[: None if everywhere else 1] = torch.tensor(poison).to(changed.dtype)
    return [changed if index == victim else tensor for index, tensor in enumerate(slices)]


def per_slice_outputs(trial):
    """The results and the batched arguments, or the exception."""
    torch.default_generator.manual_seed(0)
    outputs = trial.in_vmap()
    if isinstance(outputs, Exception):
        return outputs
    results, arguments = outputs[: -len(trial.args)], outputs[-len(trial.args) :]
    return results + [t for t, dim in zip(arguments, trial.levels[0], strict=True) if dim == 0]


def check_no_leak(sample, transform):
    comparison = transform.compare(sample)
    # Outside vmap, a shared operand's gradient is rightly a sum over the slices.
    ways = dim_0_ways(comparison, shares=transform is not VJP_VMAP)

    @settings(max_examples=6 if os.environ.get("BATCHRULES_ALL_SAMPLES") else 3)
    @given(st.data(), st.sampled_from(ways), st.integers(0, 2), POISONS, st.booleans())
    def no_leak(data, way, victim, poison, everywhere):
        batched = [i for i, layout in enumerate(way[1]) if layout.places != (None,)]
        targets = set(batched) - data.draw(st.sets(st.sampled_from(batched), max_size=1))
        versions = [
            poisoned(sample, slices, victim, poison, everywhere)
            if i in (targets or batched)
            else slices
            for i, slices in enumerate(comparison.versions)
        ]
        clean = Trial(sample, comparison, way)
        dirty = Trial(sample, comparison._replace(versions=versions), way)
        before, after = per_slice_outputs(clean), per_slice_outputs(dirty)
        for trial, outputs in ((clean, before), (dirty, after)):
            if isinstance(outputs, Exception):
                if isinstance(trial.in_loop(), Exception) or "slices disagree" in str(outputs):
                    return
                raise AssertionError(f"{transform.name} of {trial} raised") from outputs
        for other in {0, 1, 2} - {victim}:
            torch.testing.assert_close(
                [t[other] for t in after],
                [t[other] for t in before],
                equal_nan=True,
                msg=lambda problem: f"{transform.name} of {dirty}: {problem}",
            )

    no_leak()


@pytest.mark.parametrize("example", all_examples(), ids=str)
def test_changing_one_slice_changes_no_other(example):
    with (example.context or contextlib.nullcontext)():
        sample = Sample("", str(example), example.call(SMALL))
        check_no_leak(sample, VMAP)
        if "backward" in example.op.name():  # It is a gradient already.
            return
        inexact = [i for i, tensor in enumerate(sample.tensors) if is_inexact(tensor)]
        sample.differentiable = [i for i in inexact if has_gradient(sample, i)]
        if sample.differentiable:
            check_no_leak(sample, VMAP_VJP)
            check_no_leak(sample, VJP_VMAP)
