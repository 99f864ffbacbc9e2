import torch

from batchrules.authoring import aten
from tools.batch_norm_stand_ins import synchronized_batch_norm
from tools.rule_examples import Call, example, rand


def _operands(n):
    """The cotangent, input, mean, inverse deviation and weight."""
    return rand(n, 2, n // 2), rand(n, 2, n // 2), rand(2), rand(2).exp(), rand(2)


@example(aten.batch_norm_backward_reduce, context=synchronized_batch_norm)
def channel_sums(op, n):
    return Call(op, *_operands(n), True, True, True)


@example(aten.batch_norm_backward_elemt, context=synchronized_batch_norm)
def input_gradient(op, n):
    grad, x, mean, rstd, weight = _operands(n)
    counts, moments = torch.tensor([n * (n // 2), 3], dtype=torch.int32), rand(2)

    def run(grad, weight, sums):
        return op(grad, x, mean, rstd, weight, sums, moments, counts)

    return Call(run, grad, weight, rand(2))
