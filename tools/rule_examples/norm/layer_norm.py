from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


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
