"""Awkward tensors for the kernels, and a way to see which kernels ran."""

import contextlib
import itertools
import random
from unittest import mock

import pytest
import torch

from batchrules.native import library

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def seeded(count):
    """Random generators, one per case, with torch's seeded alike."""
    for seed in range(count):
        torch.manual_seed(seed)
        yield random.Random(seed)


def relaid(tensor, rng):
    """The same values; dense, or with dims permuted and gaps between the elements.

    The gaps hold NaN, and the last element ends the allocation, so stray reads show.
    """
    if rng.random() < 0.4 or not tensor.numel():
        return tensor.contiguous()
    order = list(range(tensor.dim()))
    if rng.random() < 0.5:
        rng.shuffle(order)
    strides, span = [0] * tensor.dim(), 1
    for dim in reversed(order):
        strides[dim] = span + rng.choice([0, 0, 1, 3])
        span += strides[dim] * (tensor.size(dim) - 1)
    offset = rng.randrange(3)
    storage = tensor.new_full((offset + span,), torch.nan)
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)


def leading_dims(rng, count):
    """Leading dims for ``count`` operands, each of which is shared along some of them."""
    sizes = [rng.randint(2, 3) for _ in range(rng.randrange(3))]
    return [[rng.choice([size, size, 1]) for size in sizes] for _ in range(count)]


def slice_by_slice(function, ndim, *tensors):
    """The reference: ``function`` on each dense slice of ``ndim`` leading dims that broadcast."""
    batch = torch.broadcast_shapes(*(tensor.shape[:ndim] for tensor in tensors))
    expanded = [tensor.expand(*batch, *tensor.shape[ndim:]) for tensor in tensors]
    indices = itertools.product(*map(range, batch))
    results = [function(*(tensor[i].contiguous() for tensor in expanded)) for i in indices]
    return torch.stack(results).view(*batch, *results[0].shape)


def assert_close_to_rounding(actual, expected):
    """Sums cancel, so their error is relative to the largest result, not to each."""
    tolerance = 64 * torch.finfo(expected.dtype).eps
    scale = expected.nan_to_num(posinf=0, neginf=0).abs().max().clamp(min=1).item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def on_more_threads(run):
    """Assert that the result has the same bits as on one."""
    expected = run()
    try:
        for threads in (2, 3):
            torch.set_num_threads(threads)
            torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(1)


@contextlib.contextmanager
def kernels_run():
    """Collect the names of the C++ kernels that run."""
    names, call = [], library.Library.call

    def spy(self, name, *args):
        names.append(name)
        call(self, name, *args)

    with mock.patch.object(library.Library, "call", spy):
        yield names
