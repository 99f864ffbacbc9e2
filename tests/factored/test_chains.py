"""Random programs do to factored gradients what they do to dense ones, views and writes too."""

import contextlib
import os
import random

import hypothesis
import torch
from hypothesis import strategies as st
from torch.func import grad, vmap
from torch.testing import assert_close

import batchrules
from batchrules.factored import memory
from tests.factored.chains import STEPS
from tests.factored.helpers import by_factors, by_loop, small_model

EXAMPLES = 5000 if os.environ.get("BATCHRULES_ALL_SAMPLES") else 200
LARGEST = 50_000

programs = st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 2**20)), max_size=12)


def run_step(name, seed, pool):
    rng = random.Random(seed)
    x = rng.choice([pool[-1], pool[-1], rng.choice(pool)])
    try:
        return STEPS[name](x, rng, pool)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return type(error)


def entries_of(tensor):
    """Without making the tensor dense, if that can be helped."""
    view = memory.view_of(tensor)
    if view is None:
        return tensor
    return view.stored.dense(view.dtype).as_strided(view.shape, view.strides, view.offset)


def check_program(program, batch, positions):
    torch.manual_seed(0)
    model = small_model(batch=batch, positions=positions)
    ours, looped = by_factors(*model), by_loop(*model)
    names = random.Random(len(program)).sample(sorted(ours), len(ours))
    pool = [ours[name] for name in names]
    dense = [torch.empty_like(ours[name]).copy_(looped[name]) for name in names]
    for name, seed in program:
        got, wanted = run_step(name, seed, pool), run_step(name, seed, dense)
        if isinstance(wanted, type) or isinstance(got, type):
            assert got is wanted, name
        elif wanted.numel() <= LARGEST:
            assert got.shape == wanted.shape, name
            assert got.is_contiguous() == wanted.is_contiguous(), name
            pool.append(got)
            dense.append(wanted)
    largest = max(1, *(tensor.nan_to_num(0).abs().sum().item() for tensor in dense))
    for got, wanted in zip(pool, dense, strict=True):
        for read in (entries_of, lambda tensor: tensor):
            assert_close(read(got), wanted, rtol=1e-9, atol=1e-12 * largest, equal_nan=True)


@hypothesis.settings(max_examples=EXAMPLES)
@hypothesis.given(programs, st.sampled_from([4, 4, 6, 1]), st.sampled_from([2, 1]))
def test_chains_of_ops_equal_those_on_dense_gradients(program, batch, positions):
    check_program(program, batch, positions)


def check_program_inside_vmap(program, batch, positions):
    torch.manual_seed(0)
    loss, weights, *data = small_model(batch=batch, positions=positions)

    def run(*sample):
        pool = [g.contiguous() for g in grad(loss)(weights, *sample).values()]
        random.Random(len(program)).shuffle(pool)
        for name, seed in program:
            result = run_step(name, seed, pool)
            if not isinstance(result, type) and result.numel() <= LARGEST:
                pool.append(result)
        return pool

    results = []
    for scope in (batchrules.factored, contextlib.nullcontext):
        with scope():
            results.append(vmap(run, randomness="same")(*data))
    largest = max(1, *(tensor.nan_to_num(0).abs().sum().item() for tensor in results[1]))
    assert_close(*results, rtol=1e-9, atol=1e-12 * largest, equal_nan=True)


@hypothesis.settings(max_examples=EXAMPLES // 4)
@hypothesis.given(programs, st.sampled_from([4, 1]), st.sampled_from([2, 1]))
def test_chains_of_ops_inside_vmap(program, batch, positions):
    check_program_inside_vmap(program, batch, positions)
