"""The rules read values only to report errors early, and do without them while tracing."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import batchrules
from batchrules.authoring import TORCH_RELEASE
from tests.helpers import rand

pytestmark = pytest.mark.filterwarnings("ignore")


def many_ops(x, index):
    rows = x.index_add(0, index, F.embedding(index, x)).index_fill(0, index - 1, 2)
    marked = rows.clone()
    marked[x > 0] = 1
    counts = index.bincount(minlength=4)
    return (
        grad(lambda x: x.index_select(0, index).square().sum())(x),
        marked.masked_scatter(x < 0, x).take(-index),
        counts.repeat_interleave(counts, output_size=3),
        x.histc(3),
        torch.isin(x, rows),
    )


def batch(size):
    return rand(size, 4, size + 3), torch.randint(4, (size, 3))


@pytest.mark.skipif(TORCH_RELEASE < (2, 13), reason="its index_select has no symbolic backward")
def test_one_graph_serves_every_size():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(vmap(many_ops), backend=backend, fullgraph=True, dynamic=True)
    for args in map(batch, (6, 7)):
        assert_close(compiled(*args), batchrules.loop(many_ops)(*args))
    assert len(graphs) == 1


def test_make_fx_on_real_tensors_bakes_in_no_values():
    graph = make_fx(vmap(many_ops))(*batch(2))
    args = batch(2)
    assert_close(graph(*args), batchrules.loop(many_ops)(*args))
