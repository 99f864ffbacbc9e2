import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacrev, vmap
from torch.testing import assert_close

import batchrules
from tests.helpers import rand

BATCH, CLASSES, IGNORED = 3, 4, -100
SLICES = [(CLASSES,), (1, CLASSES), (5, CLASSES), (2, CLASSES, 3), (2, CLASSES, 3, 2)]
REDUCTIONS = ["none", "mean", "sum"]


def labels_for(shape):
    labels = torch.randint(CLASSES, (BATCH, *shape[:1], *shape[2:]) if shape[1:] else (BATCH,))
    if labels[0].numel() > 1:
        labels[1].view(-1)[0] = IGNORED
    return labels


def looped(function, args, in_dims):
    def slice_of(i):
        return (x if d is None else x.select(d, i) for x, d in zip(args, in_dims, strict=True))

    return torch.stack([function(*slice_of(i)) for i in range(BATCH)])


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", SLICES, ids=str)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_losses_and_gradients_equal_the_loop(shape, reduction, is_weighted):
    def loss(x, y, weight):
        return F.cross_entropy(x, y, weight if is_weighted else None, reduction=reduction)

    def by_autograd(x, *rest):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(loss(x, *rest).square().sum(), x)[0]

    batches = rand(BATCH, *shape), labels_for(shape), rand(BATCH, CLASSES).abs()
    for in_dims in itertools.product([0, -1, None], [0, None], [0, None]):
        if in_dims[:2] == (None, None):
            continue
        pairs = zip(batches, in_dims, strict=True)
        args = [x[1] if d is None else x.movedim(0, d).contiguous() for x, d in pairs]
        assert_close(vmap(loss, in_dims)(*args), looped(loss, args, in_dims))
        gradients = vmap(grad(lambda *args: loss(*args).square().sum()), in_dims)(*args)
        assert_close(gradients, looped(by_autograd, args, in_dims))


@pytest.mark.parametrize("shape", SLICES, ids=str)
@pytest.mark.parametrize("second", [hessian, lambda f: jacrev(jacrev(f))], ids=["jvp", "vjp"])
def test_second_derivatives(shape, second):
    def loss(x, y):
        return F.cross_entropy(x, y).square()

    def by_autograd(x, y):
        return torch.autograd.functional.hessian(lambda x: loss(x, y), x)

    args = rand(BATCH, *shape), labels_for(shape)
    assert_close(vmap(second(loss))(*args), looped(by_autograd, args, (0, 0)))


@pytest.mark.parametrize("shape", SLICES, ids=str)
def test_a_sample_of_padding_has_no_mean_and_no_gradient(shape):
    x, y = rand(BATCH, *shape).requires_grad_(), labels_for(shape)
    y[0] = IGNORED
    losses, expected = vmap(F.cross_entropy)(x, y), looped(F.cross_entropy, (x, y), (0, 0))
    assert_close(losses, expected, equal_nan=True)
    (wanted,) = torch.autograd.grad(expected.sum(), x)
    assert wanted.isfinite().all()
    assert_close(torch.autograd.grad(losses.sum(), x)[0], wanted)
    assert_close(vmap(grad(F.cross_entropy))(x, y), wanted)


@pytest.mark.parametrize("shape", SLICES, ids=str)
@pytest.mark.parametrize("label", [-1, CLASSES])
def test_a_label_that_is_no_class_raises_as_in_the_loop(shape, label):
    x, y = rand(BATCH, *shape), labels_for(shape)
    y.view(-1)[-1] = label
    for mapped in (batchrules.loop, vmap):
        with pytest.raises(IndexError, match="out of bounds"):
            mapped(F.nll_loss)(x, y)
