import torch

from batchrules.authoring import aten
from tools.batch_norm_stand_ins import vendor_batch_norm
from tools.rule_examples import Call, example, rand


def operands(n):
    """The input, weight, bias, running mean and running variance."""
    return rand(n, 2, n // 2), rand(2), rand(2), rand(2), rand(2).exp()


@example(aten.native_batch_norm, aten._native_batch_norm_legit.default)
@example(aten.cudnn_batch_norm, aten.miopen_batch_norm, context=vendor_batch_norm)
def training(op, n):
    return Call(op, *operands(n), True, 0.1, 1e-5)


@example(
    aten._batch_norm_with_update,
    aten._batch_norm_no_update,
    aten._native_batch_norm_legit_no_training,
)
def fixed_mode(op, n):
    return Call(op, *operands(n), 0.1, 1e-5)


@example(aten.batch_norm_backward)
def backward(op, n):
    x, weight, _, mean, var = operands(n)
    reserve = torch.empty(0, dtype=torch.uint8)

    def gradients(grad, x, weight):
        centre, scale = x.mean((0, 2)), x.var((0, 2), correction=0).rsqrt()
        return op(grad, x, weight, mean, var, centre, scale, True, 0.0, [True] * 3, reserve)

    return Call(gradients, rand(*x.shape), x, weight)


@example(aten.native_batch_norm_backward)
def shared_data(op, n):
    x, weight, _, mean, var = operands(n)
    grad, unsaved = rand(*x.shape), x.new_empty(0)
    options = unsaved, unsaved, False, 1e-5, [True] * 3
    return Call(lambda *vectors: op(grad, x, *vectors, *options), weight, mean, var)


@example(aten.cudnn_batch_norm_backward, aten.miopen_batch_norm_backward, context=vendor_batch_norm)
def vendor_backward(op, n):
    x, weight, *_ = operands(n)
    reserve = [torch.empty(0, dtype=torch.uint8)] * (op is aten.cudnn_batch_norm_backward.default)
    grad = rand(*x.shape)
    centre, scale = x.mean((0, 2)), x.var((0, 2), correction=0).rsqrt()
    x.requires_grad_()
    return Call(lambda grad: op(x, grad, weight, None, None, centre, scale, 0.0, *reserve), grad)
