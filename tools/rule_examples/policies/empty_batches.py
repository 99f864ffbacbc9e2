import torch

from batchrules.authoring import aten
from batchrules.rules.policies.empty_batches import WITH_BACKWARD
from tools.rule_examples import Call, example, rand


def images(n, rank):
    return rand(
        2, 4, *[[n * n // 8 + 2], [n // 4 + 2, n // 2], [2, n // 4 + 2, n // 4 + 2]][rank - 1]
    )


def rank_of(op):
    return 1 if "1d" in op.name() else 3 if "3d" in op.name() else 2


def settings(op, x):
    """The arguments that follow the input."""
    name, rank = op.name(), rank_of(op)
    window = [[2] * rank, [2] * rank, [0] * rank]
    if "upsample" in name:
        return [[size + 1 for size in x.shape[2:]], *([] if "nearest" in name else [False])]
    if "pad" in name:
        return [[1] * 2 * rank]
    if "adaptive" in name:
        return [[2] * rank]
    return [*window, False, True, None] if "avg" in name else [*window, [1] * rank, False]


FORWARDS = {
    getattr(aten, f"{name}_backward").default: getattr(aten, name).default for name in WITH_BACKWARD
}


@example(*FORWARDS.values())
def forward(op, n):
    x = images(n, rank_of(op))
    return Call(op, x, *settings(op, x))


@example(*FORWARDS)
def backward(op, n):
    x = images(n, rank_of(op))

    def pull_back(cotangent):
        return torch.func.vjp(first_result, x)[1](cotangent)

    def first_result(x):
        result = FORWARDS[op](x, *settings(op, x))
        return result[0] if isinstance(result, tuple) else result

    return Call(pull_back, first_result(x))


@example(aten.pixel_shuffle, aten.pixel_unshuffle, aten.channel_shuffle)
def by_two(op, n):
    return Call(op, rand(2, 4, n // 2, n // 2), 2)


@example(aten.im2col)
def patches(op, n):
    return Call(op, images(n, 2), [2, 2], [1, 1], [0, 0], [1, 1])


@example(aten.col2im)
def from_patches(op, n):
    return Call(op, rand(2, 4, n * n // 4), [n, n], [2, 2], [1, 1], [0, 0], [2, 2])


@example(aten._fft_c2c, aten._fft_r2c, aten._fft_c2r)
def rows(op, n):
    x = rand(n, n, dtype=torch.float64 if op is aten._fft_r2c.default else torch.complex128)
    return Call(op, x, [1], 0, 2 * n - 1 if op is aten._fft_c2r.default else True)
