from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.convolution_backward.default)
def all_gradients(op, n):
    side = n // 4 + 2
    tensors = rand(1, 3, side, side), rand(1, 2, 2 * side, 2 * side), rand(3, 2, 2, 2)
    return Call(op, *tensors, [3], [2, 2], [0, 0], [1, 1], False, [0, 0], 1, [True] * 3)


@example(aten.convolution.default)
def forward(op, n):
    tensors = rand(1, 2, n // 2 + 2, n), rand(3, 2, 3, 3)
    return Call(op, *tensors, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)


@example(aten.convolution_backward.default)
def of_an_image(op, n):
    side = n // 2 + 2
    image, weight = rand(1, 1, 2 * side, 2 * side).float(), rand(4, 1, 3, 3).float()
    options = None, [2, 2], [1, 1], [1, 1], False, [0, 0], 1, [True, False, False]
    return Call(lambda grad: op(grad, image, weight, *options)[0], rand(1, 4, side, side).float())


@example(aten.convolution.default, aten.convolution_backward.default)
def of_few_channels(op, n):
    rows, columns = n // 4 + 1, 16 * (n // 16 + 1)
    image, weight = rand(1, 2, rows, columns), rand(3, 2, 3, 3)
    options = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    if op is aten.convolution.default:
        return Call(op, image, weight, rand(3), *options)
    return Call(op, rand(1, 3, rows, columns), image, weight, [3], *options, [True] * 3)
