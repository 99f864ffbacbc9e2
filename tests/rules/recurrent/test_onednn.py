import pytest
import torch
from torch.func import functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from batchrules import check
from batchrules.authoring import aten
from tests.helpers import served
from tests.rules.recurrent.models import FEATURES, NETWORKS, variations


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("result", [0, 1, 2], ids=["output", "hidden", "memory"])
@pytest.mark.parametrize(
    "options",
    [{"num_layers": 2, "bidirectional": True, "batch_first": True}, {"bias": False}],
    ids=["stacked", "no bias"],
)
def test_batched_cotangent_through_an_eager_graph(options, result, create_graph):
    module, x = NETWORKS["lstm"](**options), torch.randn(4, 2, FEATURES, requires_grad=True)
    output, state = module(x)
    chosen, leaves = (output, *state)[result], (x, *module.parameters())

    def pull_back(cotangent):
        return torch.autograd.grad(chosen, leaves, cotangent, True, create_graph)

    with served(aten.mkldnn_rnn_layer_backward.default) as seen:
        check(pull_back, variations(chosen.detach()))
    assert seen or create_graph


def test_traced_graph():
    module, x = NETWORKS["lstm"](bidirectional=True), torch.randn(4, 2, FEATURES)
    traced = make_fx(lambda x: module(x)[0])(x)
    with served(aten.mkldnn_rnn_layer.default) as seen:
        check(traced, variations(x))
    assert seen


def test_traced_backward_does_not_need_the_workspace():
    module, x = NETWORKS["lstm"](), torch.randn(4, 2, FEATURES, requires_grad=True)
    traced = make_fx(lambda x: torch.autograd.grad(module(x)[0].sum(), x))(x)
    assert_close(functionalize(traced)(x.detach()), traced(x))
