import functools

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.stand_ins import stand_ins


@example(aten.native_layer_norm)
def affine(op, n):
    return Call(op, rand(n, n), [n], rand(n), rand(n), 1e-5)


@example(aten.native_layer_norm_backward)
def all_gradients(op, n):
    x, bias = rand(n, n), rand(n)
    _, mean, rstd = aten.native_layer_norm(x, [n], None, None, 1e-5)

    def backward(grad, x, weight):
        return op(grad, x, [n], mean, rstd, weight, bias, [True] * 3)

    return Call(backward, rand(n, n), x, rand(n))


@example(aten.native_layer_norm_backward)
def of_wide_rows(op, n):
    return all_gradients(op, n + 8)


def _rms_backward(grad, x, shape, rstd, weight, wanted):
    unit, pulled = x * rstd, grad * weight
    return (pulled - unit * (unit * pulled).mean(-1, keepdim=True)) * rstd, (grad * unit).sum(0)


@example(
    aten._fused_rms_norm_backward,
    context=functools.partial(stand_ins, _fused_rms_norm_backward=_rms_backward),
)
def rms_gradients(op, n):
    return Call(op, rand(n, n), rand(n, n), [n], rand(n, 1).exp(), rand(n), [True, True])
