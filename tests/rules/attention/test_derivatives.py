import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import jvp
from torch.testing import assert_close

from batchrules.rules.attention.unfused import TAKES_CAUSAL_WITH_MASK
from batchrules.testing import check_derivatives
from tests.helpers import rand
from tests.rules.derivative_checks import (
    check_against_eager,
    check_late_transforms,
    check_stays_fused,
    gradient,
)

attention = F.scaled_dot_product_attention
# The last query may see no key.
VISIBLE = torch.tensor([[1, 0, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0]]).bool()
BIAS = torch.linspace(-1, 1, 24).double().view(2, 1, 3, 4).masked_fill(~VISIBLE, -torch.inf)

OPTIONS = {
    "plain": {},
    "boolean mask": {"attn_mask": VISIBLE},
    "additive mask": {"attn_mask": BIAS, "scale": 0.3},
    "causal": {"is_causal": True},
    "grouped queries": {"enable_gqa": True},
}
if TAKES_CAUSAL_WITH_MASK:
    OPTIONS["causal and masked"] = {"is_causal": True, "attn_mask": VISIBLE}


def inputs(key_heads=4):
    return rand(2, 4, 3, 2), rand(2, key_heads, 4, 2), rand(2, key_heads, 4, 2)


@pytest.mark.parametrize("check", [check_derivatives, check_against_eager, check_late_transforms])
@pytest.mark.parametrize("name", OPTIONS)
def test_every_derivative(name, check):
    options = OPTIONS[name]
    check(functools.partial(attention, **options), *inputs(2 if "enable_gqa" in options else 4))


def test_derivatives_with_respect_to_the_mask():
    check_derivatives(attention, *inputs(), BIAS)


def test_backward_reaches_a_mask_that_grad_does_not_differentiate():
    def first(mask):
        return gradient(attention, 1)(*args, mask)

    args = inputs()
    assert torch.autograd.gradcheck(first, rand(3, 4).requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("training", [True, False])
def test_transformer_with_frozen_weights(training):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True, dtype=torch.double)
    encoder = nn.TransformerEncoder(layer, 1).train(training).requires_grad_(False)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    check_derivatives(lambda x: encoder(x, src_key_padding_mask=padding)[:, :2], rand(2, 3, 4))


def test_dropout_drops_the_same_weights_from_value_and_tangent():
    query, key, value = inputs()
    result, tangent = jvp(lambda v: attention(query, key, v, dropout_p=0.5), (value,), (value,))
    assert_close(tangent, result)
    assert not torch.allclose(result, attention(query, key, value))


def test_autocast_gives_eagers_dtype():
    args = tuple(x.float() for x in inputs())
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert {x.dtype for x in jvp(attention, args, args)} == {attention(*args).dtype}


def test_one_reverse_pass_keeps_the_fused_kernels():
    masked = functools.partial(attention, attn_mask=VISIBLE)
    check_stays_fused(masked, *inputs(), kernels="flash_attention", formula_op="bmm")


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v: attention(q, k.float(), v),
        lambda q, k, v: attention(q, k, v, VISIBLE.long()),
        lambda q, k, v: attention(q, k[:, :2], v[:, :2]),
    ],
)
def test_what_eager_refuses_is_refused(fn):
    with pytest.raises(RuntimeError):
        fn(*inputs())
    with pytest.raises(RuntimeError):
        jvp(fn, inputs(), inputs())
