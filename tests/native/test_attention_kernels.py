"""The attention kernels equal ATen's fused one, on every build, at odd sizes and strides."""

import math

import pytest
import torch

from batchrules.authoring import aten
from batchrules.native.attention import MOST, Call
from tests.native.helpers import (
    assert_close_to_rounding,
    every_dtype,
    on_more_threads,
    relaid,
    seeded,
    slice_by_slice,
)

pytestmark = [pytest.mark.usefixtures("every_build"), every_dtype]


def check(query, key, value, mask, is_causal=False, scale=None, lay_out=lambda tensor: tensor):
    masks = [] if mask is None else [mask]

    def expected(op, count, *tensors):
        def run(index, *slices):
            options = {"attn_mask": slices[-1] if masks else None, "scale": scale}
            return op(*slices[: len(tensors)], 0.0, is_causal, **options)[index]

        runs = (lambda *slices, index=index: run(index, *slices) for index in range(count))
        return [slice_by_slice(each, 1, *tensors, *masks) for each in runs]

    operands = query, key, value
    results = expected(aten._scaled_dot_product_flash_attention_for_cpu, 2, *operands)
    grad = torch.randn_like(results[0])
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    gradients = expected(backward, 3, grad, *operands, *results)
    call = Call(
        *map(lay_out, operands), *(map(lay_out, masks) if masks else [None]), is_causal, scale
    )
    actual = *call.forward(), *call.backward(*map(lay_out, (grad, *results)))
    for found, wanted in zip(actual, results + gradients, strict=True):
        assert_close_to_rounding(found, wanted)


def test_odd_sizes_and_strides(dtype):
    for rng in seeded(50):
        heads = rng.randint(1, 2), rng.randint(1, 3)
        length, keys = (rng.choice([1, 3, 8, 17, 32, 33, 70]) for _ in range(2))
        features = rng.choice([1, 5, 16, 24, 40])
        shapes = [(*heads, n, features) for n in (length, keys, keys)]
        shapes.append([rng.choice([1, size]) for size in (*heads, length, keys)])
        *operands, mask = (torch.randn(rng.choice([1, 2]), *s, dtype=dtype) for s in shapes)
        mask = rng.choice([None, mask, mask.masked_fill(mask > 1, -math.inf)])
        options = rng.random() < 0.5, rng.choice([None, 0.3])
        check(*operands, mask, *options, lambda t, rng=rng: relaid(t, rng))


def test_the_largest_sizes(dtype):
    query, key, value = torch.randn(3, 1, 1, 1, MOST, MOST, dtype=dtype)
    check(query, key, value, None)


@pytest.mark.parametrize("blank", [-math.inf, "lowest"])
def test_a_query_that_may_see_no_key(blank, dtype):
    mask = torch.zeros(1, 1, 1, 9, 9, dtype=dtype)
    mask[..., 2, :] = mask[..., 5:] = torch.finfo(dtype).min if blank == "lowest" else blank
    check(*torch.randn(3, 2, 1, 2, 9, 4, dtype=dtype), mask)


@pytest.mark.parametrize("which", range(3))
def test_a_nan_stays_in_its_head(which, dtype):
    operands = torch.randn(3, 2, 1, 2, 20, 4, dtype=dtype)
    operands[which, 0, 0, 1, 3, 2] = math.nan
    out, _ = Call(*operands, None, False, None).forward()
    query, key, value = operands
    assert_close_to_rounding(out, (query @ key.mT / 2).softmax(-1) @ value)


def test_operands_that_do_not_fit_are_refused(dtype):
    x, long = (
        torch.zeros(1, 1, 2, 3, 4, dtype=dtype),
        torch.zeros(1, 1, 2, MOST + 1, 4, dtype=dtype),
    )
    for bad in [
        (x, x, x[..., :2], None),
        (x, x, x.half(), None),
        (x, x, x, x),
        (x, long, long, None),
    ]:
        with pytest.raises(RuntimeError, match="expects fitting sizes"):
            Call(*bad, False, None).forward()
    with pytest.raises(RuntimeError, match="a result per query"):
        Call(x, x, x, None, False, None).backward(x, x, x)


def test_bits_do_not_depend_on_the_threads(dtype):
    call = Call(*torch.randn(3, 9, 1, 5, 50, 16, dtype=dtype), None, True, None)
    on_more_threads(lambda: call.backward(call.query, *call.forward()))
