import pytest
import torch
from torch.func import grad, vmap

from batchrules import check
from tests.helpers import check_refusal, rand


def test_clipping_per_sample_gradients():
    def clipped(weights, x):
        grads = grad(lambda w: (x @ w[0] + w[1]).sin().sum())(weights)
        norm = torch.nn.utils.get_total_norm(grads, foreach=True)
        torch._foreach_mul_(grads, (0.5 / norm).clamp(max=1))
        return grads

    check(clipped, [rand(4, 2), rand(2)], rand(3, 4), in_dims=(None, 0))


def test_an_entry_that_is_not_batched_stays_shared():
    shared = rand(2)
    sums = vmap(lambda x: torch._foreach_add([x, shared], 1), out_dims=(0, None))(rand(3, 4))
    torch.testing.assert_close(sums[1], shared + 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch._foreach_add([x, x], [x]),
        lambda x: torch._foreach_mul([x], [1.0, 2.0]),
        lambda x: torch._foreach_mul([x], x),
        lambda x: torch._foreach_addcmul([x], [x], [x], x),
    ],
)
def test_arguments_that_do_not_match_the_list_are_refused(call):
    check_refusal(call, rand(3, 2))
