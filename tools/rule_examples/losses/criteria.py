import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.rule_examples.differentiated import tangent_of_pullback

NONE, MEAN, SUM = range(3)


def classes(n):
    return torch.arange(n) % (n - 1)


def labels(n):
    """Two labels a row; -1 ends them."""
    return torch.randint(n, (n, n)).index_fill(1, torch.tensor([2]), -1)


@example(aten.mse_loss, aten.huber_loss, aten.smooth_l1_loss, aten.soft_margin_loss)
def mean(op, n):
    return Call(op, rand(n, n), rand(n, n))


@example(aten.soft_margin_loss_backward)
def gradient_of_mean(op, n):
    return Call(op, rand(), rand(n, n), rand(n, n).sign(), MEAN)


@example(aten.soft_margin_loss_backward)
def tangent_of_gradient(op, n):
    labels = rand(n, n).sign()
    return tangent_of_pullback(lambda x: aten.soft_margin_loss(x, labels), rand(n, n))


@example(aten.kl_div)
def distributions(op, n):
    return Call(op, rand(n, n).log_softmax(-1), rand(n, n).softmax(-1), SUM)


@example(aten.margin_ranking_loss, aten.triplet_margin_loss)
def three_operands(op, n):
    return Call(op, rand(n, n), rand(n, n), rand(n, n))


@example(aten.multi_margin_loss)
def weighted(op, n):
    return Call(op, rand(n, n), classes(n), 2, 0.5, rand(n).abs())


@example(aten.multi_margin_loss_backward)
def weighted_gradient(op, n):
    return Call(op, rand(), rand(n, n), classes(n), 2, 0.5, rand(n).abs())


@example(aten.multilabel_margin_loss, aten.multilabel_margin_loss_forward)
def labelled(op, n):
    return Call(op, rand(n, n), labels(n), MEAN)


@example(aten.multilabel_margin_loss_backward)
def labelled_gradient(op, n):
    x, y = rand(n, n), labels(n)
    return Call(op, rand(n), x, y, NONE, aten.multilabel_margin_loss_forward(x, y, NONE)[1])
