import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.rule_examples.losses.criteria import MEAN, NONE

IGNORED = 1


def scored(op, n):
    """Scores, labels of which some are ignored, and a weight for each class."""
    shape = (2, 4, n // 2, n // 4) if "2d" in op.name() else (n, n)
    labels = torch.randint(shape[1], (shape[0], *shape[2:]))
    labels.view(-1)[:2] = torch.tensor([0, IGNORED])
    return rand(*shape), labels, rand(shape[1]).abs()


@example(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def mean(op, n):
    x, y, weight = scored(op, n)
    return Call(lambda x, y: op(x, y, weight, MEAN, IGNORED), x, y)


@example(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def unreduced(op, n):
    x, y, _ = scored(op, n)
    return Call(op, x, y, None, NONE, IGNORED)


@example(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def gradient_of_mean(op, n):
    x, y, weight = scored(op, n)
    total = torch.tensor(3.0, dtype=x.dtype)
    return Call(lambda grad, x, y: op(grad, x, y, weight, MEAN, IGNORED, total), rand(), x, y)
