import pytest
import torch
from torch.func import vmap

import batchrules
from tests.helpers import rand


def test_an_outer_product_of_transposed_operands_can_be_viewed():
    batchrules.check(lambda a, b: a.T.mm(b.T).view(-1), rand(1, 4, 3), rand(5, 1, 3), in_dims=2)


@pytest.mark.parametrize("other", [rand(3, 1, 2).float(), rand(3, 2, 2), rand(3, 1)])
def test_what_mm_refuses_is_not_broadcast(other):
    with pytest.raises(RuntimeError):
        vmap(torch.mm)(rand(3, 2, 1), other)


def test_the_outer_product_of_a_zero_tangent_can_be_written():
    zeros, rows = torch._efficientzerotensor(3, 2, 1, dtype=torch.float64), rand(3, 1, 4)
    result = vmap(lambda column, row: column.mm(row).add_(row))(zeros, rows)
    torch.testing.assert_close(result, rows.expand(3, 2, 4))
