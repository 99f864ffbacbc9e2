import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

import batchrules
from tests.helpers import rand


def score(x, labels, num_classes=4):
    return (x.sin() * F.one_hot(labels, num_classes)).sum()


@pytest.mark.parametrize("shape", [(), (2,), (0,)])
def test_under_grad(shape):
    batchrules.check(grad(score), rand(3, *shape, 4), torch.randint(4, (3, *shape)))


@pytest.mark.parametrize("fn", [score, grad(score)])
@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_out_of_range_raises(fn, label):
    with pytest.raises(RuntimeError, match="out of bounds"):
        vmap(fn)(rand(3, 4), torch.tensor([0, label, 1]))


def test_the_number_of_classes_is_inferred_only_where_slices_agree():
    batchrules.check(F.one_hot, torch.tensor([[0, 2], [2, 1]]))
    with pytest.raises(RuntimeError, match="disagree"):
        vmap(F.one_hot)(torch.tensor([[0, 2], [0, 1]]))
