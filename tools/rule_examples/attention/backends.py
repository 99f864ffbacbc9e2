import torch
from torch import nn

from batchrules.authoring import aten
from tools import device
from tools.attention_stand_ins import cuda_attention
from tools.rule_examples import Call, example, rand

_KEYS = 8


def _heads(n, length=None):
    return rand(2, 2, length or max(n // 2, 3), max(n // 8, 2))


def _mask(n):
    return rand(2, 1, 1, max(n // 2, 3))


@example(aten._scaled_dot_product_flash_attention_for_cpu)
def masked(op, n):
    return Call(op, _heads(n), _heads(n), _heads(n), attn_mask=_mask(n))


@example(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def causal(op, n):
    q, k, v = _heads(n), _heads(n), _heads(n)
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)
    return Call(lambda grad, k, out: op(grad, q, k, v, out, lse, 0.0, True), _heads(n), k, out)


@example(
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
)
def over_a_sentence(op, n):
    q, k, v = (rand(1, max(n // 16, 1), 8 + n // 4, 2 + n // 8) for _ in range(3))
    if "backward" not in op.name():
        return Call(op, q, k, v)
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
    return Call(lambda grad, k: op(grad, q, k, v, out, lse, 0.0, False), torch.randn_like(q), k)


@example(aten.scaled_dot_product_attention)
def learned_mask(op, n):
    q, v, weight = _heads(n), _heads(n), rand().requires_grad_()
    return Call(lambda k, mask: op(q, k, v, mask * weight).detach(), _heads(n), _mask(n))


@example(
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
    context=cuda_attention,
)
def biased(op, n):
    q, v = _heads(n), _heads(n, _KEYS)

    def forward(k, bias):
        return op(q, k, v, bias.expand(*q.shape[:3], _KEYS), True)[:2]

    return Call(forward, _heads(n, _KEYS), rand(2, 1, 1, _KEYS))


def _pullback(forward, n):
    q, v = _heads(n), _heads(n, _KEYS)

    def pull(grad, k):
        return torch.func.vjp(lambda k: forward(q, k, v)[0], k.contiguous())[1](grad)

    return Call(pull, _heads(n), _heads(n, _KEYS))


@example(
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_backward,
    context=cuda_attention,
)
def through_flash(op, n):
    return _pullback(aten._scaled_dot_product_flash_attention, n)


@example(aten._scaled_dot_product_efficient_attention_backward, context=cuda_attention)
def through_efficient(op, n):
    return _pullback(lambda *qkv: aten._scaled_dot_product_efficient_attention(*qkv, None, True), n)


@example(aten._scaled_dot_product_cudnn_attention_backward, context=cuda_attention)
def through_cudnn(op, n):
    return _pullback(lambda *qkv: aten._scaled_dot_product_cudnn_attention(*qkv, None, True), n)


def _frozen(module):
    module.double().eval().requires_grad_(False)

    def call(*args, **kwargs):
        with device.default_paused():
            return module(*args, **kwargs)

    return call


def _layer(n):
    return nn.TransformerEncoderLayer(_width(n), 2, _width(n), batch_first=True)


def _width(n):
    return max(n // 4, 4)


def _tokens(n):
    return rand(2, _width(n), _width(n))


@example(aten._native_multi_head_attention)
def self_attention(op, n):
    module = _frozen(nn.MultiheadAttention(_width(n), 2, batch_first=True))
    return Call(lambda x: module(x, x, x), _tokens(n))


@example(aten._transformer_encoder_layer_fwd)
def encoder_layer(op, n):
    return Call(_frozen(_layer(n)), _tokens(n))


@example(aten._nested_tensor_from_mask_left_aligned, aten._nested_tensor_from_mask)
def padded_encoder(op, n):
    encoder = _frozen(nn.TransformerEncoder(_layer(n), 1))

    def encode(x, lengths):
        return encoder(x, src_key_padding_mask=torch.arange(_width(n)) >= lengths[:, None])

    return Call(encode, _tokens(n), torch.tensor([2, _width(n)]))
