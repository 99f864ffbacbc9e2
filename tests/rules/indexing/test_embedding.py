import pytest
import torch
import torch.nn.functional as F
from torch import tensor as T
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import batchrules
from batchrules.authoring import aten
from tests.helpers import rand
from tests.rules.indexing.helpers import autograd_gradients

WORDS = T([[[0, 1], [1, 1]], [[2, 0], [1, 2]], [[1, 3], [3, 3]]])


def test_every_table_has_its_own_padding_row():
    weight = rand(2, 3, 1).requires_grad_()
    look_up = vmap(lambda w, i: F.embedding(i, w, padding_idx=0))
    look_up(weight, T([[0, 1], [0, 1]])).sum().backward()
    assert weight.grad.squeeze(-1).tolist() == [[0, 1, 0], [0, 1, 0]]


def test_frequencies_are_counted_per_slice():
    weight = rand(2, 1).requires_grad_()
    look_up = vmap(lambda i: F.embedding(i, weight, scale_grad_by_freq=True))
    look_up(T([[0, 0], [0, 1]])).sum().backward()
    assert weight.grad.flatten().tolist() == [2, 1]


@pytest.mark.parametrize("in_dims", [(0, 0), (None, 0), (0, None), (1, 2)])
@pytest.mark.parametrize("padding_idx", [None, 1, -1])
@pytest.mark.parametrize("scale", [False, True])
def test_gradients_inside_and_outside_vmap(in_dims, padding_idx, scale):
    def look_up(weight, words):
        return F.embedding(words, weight, padding_idx, scale_grad_by_freq=scale)

    args = [
        arg[0] if dim is None else arg.movedim(0, dim)
        for arg, dim in zip((rand(3, 4, 2), WORDS), in_dims, strict=True)
    ]
    assert_close(*autograd_gradients(look_up, *args, in_dims=in_dims))
    batchrules.check(grad(lambda *a: look_up(*a).sin().sum()), *args, in_dims=in_dims)


def test_the_padding_row_keeps_its_tangent():
    weight, tangent = rand(3, 4, 2).requires_grad_(), rand(3, 4, 2)

    def look_up(weight):
        return vmap(lambda w, i: F.embedding(i, w, padding_idx=1))(weight, WORDS)

    assert_close(jvp(look_up, (weight,), (tangent,))[1], look_up(tangent))


def test_a_stray_index_adds_no_gradient_to_the_neighbour():
    backward = vmap(lambda g, i: aten.embedding_dense_backward(g, i, 2, -1, False))
    gradients = backward(torch.ones(2, 2, 1), T([[0, 2], [-1, 1]]))
    assert gradients.squeeze(-1).tolist() == [[1, 0], [0, 1]]


def test_max_norm_renormalises_the_used_rows_of_a_shared_table():
    table = T([[3.0, 4], [6, 8], [0.3, 0.4], [30, 40]])
    rows = vmap(lambda i: F.embedding(i, table, max_norm=1))(T([[0], [1], [2]]))
    assert_close(table, T([[0.6, 0.8], [0.6, 0.8], [0.3, 0.4], [30, 40]]))
    assert_close(rows[:, 0], table[:3])
