import functools

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.stand_ins import demand, stand_ins


def as_in_cudnn(op):
    def kernel(x, *size):
        demand(size[0] <= 65535, "at most 65535 transforms")
        return op(x, size, True)

    return kernel


cudnn_generator = functools.partial(
    stand_ins,
    cudnn_affine_grid_generator=as_in_cudnn(aten.affine_grid_generator),
    cudnn_affine_grid_generator_backward=as_in_cudnn(aten.affine_grid_generator_backward),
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
