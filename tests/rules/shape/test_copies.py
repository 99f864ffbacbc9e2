import pytest
import torch
from torch.func import functionalize, vmap

from batchrules import check
from tests.helpers import check_refusal, rand


def test_a_function_without_views_or_mutations():
    def edit(x, value):
        y = x.clone()
        y[0].fill_(value)
        y.t()[1:].zero_()
        y.unsqueeze(0).squeeze(0)[-1].copy_(x[1])
        return y

    check(functionalize(edit, remove="mutations_and_views"), rand(2, 3, 3), rand(2))


def test_a_copy_of_a_view_is_dense_and_no_alias():
    x = rand(2, 3, 4)
    before = x.clone()
    vmap(lambda x: torch.select_copy(x, 1, 0).view(3).zero_())(x)
    assert torch.equal(x, before)


@pytest.mark.parametrize("op", [torch.ops.aten.fill.Tensor, torch.ops.aten.copy.default])
def test_a_source_of_higher_rank_is_refused(op):
    check_refusal(op, rand(2, 3), rand(2, 2, 3))


@pytest.mark.parametrize("fill", [torch.ops.aten.fill, lambda x, value: x.clone().fill_(value)])
def test_gradient_of_a_batched_fill_value(fill):
    x, values = rand(3, 4), rand(3)
    gradient = torch.func.grad(lambda values: (vmap(fill)(x, values) * x).sum())(values)
    torch.testing.assert_close(gradient, x.sum(1))
