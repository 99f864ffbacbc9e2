import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from batchrules import check
from batchrules.testing import check_derivatives
from tests.helpers import check_refusal, rand

reductions = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
pointwise_losses = pytest.mark.parametrize("loss", [F.mse_loss, F.smooth_l1_loss, F.huber_loss])


def with_gradient(loss):
    return lambda *args: (loss(*args), grad(lambda *args: loss(*args).sin().sum())(*args))


@pointwise_losses
@reductions
def test_every_prediction_against_every_target(loss, reduction):
    predictions, targets = rand(2, 4), rand(3, 4)

    def pair(x, y):
        return loss(x, y, reduction=reduction)

    expected = torch.stack([torch.stack([pair(x, y) for y in targets]) for x in predictions])
    actual = vmap(vmap(pair, (None, 0)), (0, None))(predictions, targets)
    torch.testing.assert_close(actual, expected)


def test_derivatives_of_a_pointwise_loss():
    check_derivatives(F.smooth_l1_loss, rand(2, 3), rand(2, 3))


@reductions
@pytest.mark.parametrize(("shape", "target_shape"), [((), ()), ((2, 3), (3,)), ((0,), (0,))])
def test_soft_margin(reduction, shape, target_shape):
    reduced = F._Reduction.get_enum(reduction)
    loss = with_gradient(lambda x, y: torch.ops.aten.soft_margin_loss(x, y, reduced))
    check(loss, rand(3, *shape), rand(3, *target_shape).sign())


@reductions
@pytest.mark.parametrize(
    ("shape", "target_shape"), [((), ()), ((4,), ()), ((4,), (1,)), ((1, 4), ()), ((2, 4), (2,))]
)
@pytest.mark.parametrize("weight_dim", [0, None])
def test_multi_margin(reduction, shape, target_shape, weight_dim):
    classes = shape[-1] if shape else 1
    loss = with_gradient(lambda x, y, w: F.multi_margin_loss(x, y, weight=w, reduction=reduction))
    weight = rand(classes) if weight_dim is None else rand(3, classes)
    targets = torch.randint(classes, (3, *target_shape))
    check(loss, rand(3, *shape), targets, weight, in_dims=(0, 0, weight_dim))


@reductions
@pytest.mark.parametrize("shape", [(), (4,), (1, 4), (2, 4)])
def test_multilabel_margin(reduction, shape):
    loss = with_gradient(lambda x, y: F.multilabel_margin_loss(x, y, reduction=reduction))
    check(loss, rand(3, *shape), torch.randint(-1, shape[-1] if shape else 1, (3, *shape)))


def test_kl_div_divides_by_the_rows_of_one_slice():
    log_p, q = rand(3, 2, 4).log_softmax(-1), rand(3, 2, 4).softmax(-1)
    check(lambda log_p, q: F.kl_div(log_p, q, reduction="batchmean"), log_p, q)


@pytest.mark.parametrize(
    ("loss", "shape", "targets"),
    [
        (F.multi_margin_loss, (1, 3), [[0], [3]]),
        (F.multi_margin_loss, (1, 3), [[0], [-1]]),
        (F.multi_margin_loss, (2, 3), [[[0, 1]], [[0, 1]]]),
        (F.multi_margin_loss, (1, 1, 3), [[0], [1]]),
        (F.multilabel_margin_loss, (2,), [[0, 1], [2, -1]]),
        (F.multilabel_margin_loss, (1, 2), [[0, 1], [1, -1]]),
        (torch.ops.aten.soft_margin_loss, (1,), [[1, 1], [1, -1]]),
    ],
)
def test_bad_targets_are_refused(loss, shape, targets):
    check_refusal(loss, rand(2, *shape), torch.tensor(targets))


@pytest.mark.parametrize("weight", [torch.ones(2, 4).double(), torch.ones(2, 3)])
def test_class_weights_that_do_not_fit_are_refused(weight):
    targets = torch.tensor([0, 1])
    check_refusal(lambda x, y, w: F.multi_margin_loss(x, y, weight=w), rand(2, 3), targets, weight)
