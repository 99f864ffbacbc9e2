from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.rrelu, aten.rrelu_)
def evaluation(op, n):
    return Call(op, rand(n, n), 0.1, 0.3)


@example(aten.rrelu_with_noise, aten.rrelu_with_noise_)
def evaluation_with_noise(op, n):
    return Call(op, rand(n, n), rand(n, n), 0.1, 0.3)


@example(aten.rrelu_with_noise_backward)
def backward(op, n):
    return Call(op, rand(n, n), rand(n, n), rand(n, n), 0.1, 0.3, True, False)
