import functools

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.stand_ins import stand_ins

cudnn_generator = functools.partial(
    stand_ins,
    cudnn_affine_grid_generator=lambda theta, *size: aten.affine_grid_generator(theta, size, True),
    cudnn_affine_grid_generator_backward=lambda grad, *size: aten.affine_grid_generator_backward(
        grad, size, True
    ),
)


@example(aten.affine_grid_generator)
def forward(op, n):
    return Call(op, rand(2, 2, 3), [2, 1, n // 2, n], False)


@example(aten.affine_grid_generator_backward)
def backward(op, n):
    return Call(op, rand(2, n // 2, n, 2), [2, 1, n // 2, n], False)


@example(aten.cudnn_affine_grid_generator, context=cudnn_generator)
def cudnn(op, n):
    return Call(op, rand(2, 2, 3), 2, 1, n // 2, n)


@example(aten.cudnn_affine_grid_generator_backward, context=cudnn_generator)
def cudnn_backward(op, n):
    return Call(op, rand(2, n // 2, n, 2), 2, 1, n // 2, n)
