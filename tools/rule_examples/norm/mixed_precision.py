import functools

import torch

from batchrules.authoring import aten
from tools.batch_norm_stand_ins import vendor_batch_norm
from tools.rule_examples import Call, example

_EPS = 1e-5


def _activations(n):
    return torch.randn(2, n, n // 2).bfloat16()


def _normalise(op, x, weight, bias=None):
    """Call a forward op without running statistics."""
    n, c, length = x.shape
    arguments = {
        aten.layer_norm: ([c, length], weight, bias),
        aten.native_layer_norm: ([c, length], weight, bias, _EPS),
        aten.group_norm: (2, weight, bias),
        aten.native_group_norm: (weight, bias, n, c, length, 2, _EPS),
        aten.batch_norm: (weight, bias, None, None, True, 0.1, _EPS, False),
        aten.instance_norm: (weight, bias, None, None, True, 0.1, _EPS, False),
        aten.native_batch_norm: (weight, bias, None, None, True, 0.1, _EPS),
        aten._native_batch_norm_legit: (weight, bias, True, 0.1, _EPS),
    }
    return op(x.contiguous(), *arguments[op.overloadpacket])


def _weight(op, n):
    return torch.randn((n, n // 2) if "layer" in op.name() else n)


@example(
    aten.layer_norm,
    aten.native_layer_norm,
    aten.group_norm,
    aten.native_group_norm,
    aten.batch_norm,
    aten.instance_norm,
    aten.native_batch_norm,
    aten._native_batch_norm_legit.no_stats,
)
def forward(op, n):
    return Call(functools.partial(_normalise, op), _activations(n), _weight(op, n))


@example(aten._native_batch_norm_legit.default)
def with_running_statistics(op, n):
    mean, variance = torch.randn(n), torch.rand(n) + 1
    return Call(lambda x: op(x, None, None, mean, variance, False, 0.1, _EPS)[0], _activations(n))


@example(
    aten.native_layer_norm_backward,
    aten.native_group_norm_backward,
    aten.native_batch_norm_backward,
)
def cotangent(op, n):
    forward_op = getattr(aten, op.overloadpacket.__name__.removesuffix("_backward")).default
    x = _activations(n).requires_grad_()
    out = _normalise(forward_op, x, _weight(op, n))[0]
    return Call(lambda v: torch.autograd.grad(out, x, v, retain_graph=True), _activations(n))


@example(aten.cudnn_batch_norm_backward, context=vendor_batch_norm)
def cudnn_cotangent(op, n):
    x, weight = _activations(n), _weight(op, n)
    saved = _normalise(aten.native_batch_norm.default, x, weight)[1:]
    reserve = torch.empty(0, dtype=torch.uint8)
    return Call(lambda v: op(x, v, weight, None, None, *saved, _EPS, reserve), _activations(n))
