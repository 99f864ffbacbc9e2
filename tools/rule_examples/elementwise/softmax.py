from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten._softmax.default, aten._log_softmax.default)
def three_classes(op, n):
    return Call(op, rand(n * n // 3, 3), -1, False)


@example(aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
def gradient(op, n):
    grad, result = rand(n * n // 3, 3), rand(n * n // 3, 3)
    return Call(op, grad, result, 1, grad.dtype)
