"""Gradients of weights that are large enough to be held as factors."""

import torch
import torch.nn.functional as F
from torch.func import grad

import batchrules
from batchrules.authoring import aten
from batchrules.factored import layers  # noqa: F401
from tools.rule_examples import Call, example, rand

WIDTH = 160
_LAYERS = {
    aten.mm.default: (lambda w, x: x @ w, (WIDTH, WIDTH)),
    aten.bmm.default: (lambda w, x: torch.bmm(x[:, None], w), (2, WIDTH, WIDTH)),
    aten.ger.default: (lambda w, x: w @ x[0], (WIDTH, WIDTH)),
    aten.bilinear.default: (lambda w, x: F.bilinear(x, x[:, :8], w), (16, WIDTH, 8)),
    aten.convolution_backward.default: (lambda w, x: F.conv1d(x.T, w, padding=1), (64, WIDTH, 3)),
    aten.slice_backward.default: (lambda w, x: w[:2] * x, (WIDTH, WIDTH)),
}
_LOOKUPS = {
    aten.embedding_dense_backward.default: lambda w, ids: F.embedding(ids, w),
    aten._embedding_bag_backward.default: lambda w, ids: F.embedding_bag(
        ids[0], w, torch.tensor([0, 2])
    ),
    aten.index.Tensor: lambda w, ids: w[ids],
    aten.index_select.default: lambda w, ids: w.index_select(0, ids[0]),
}


@example(*_LAYERS, context=batchrules.factored)
def factored_layer(op, n):
    layer, shape = _LAYERS[op]
    return _gradient(layer, rand(*shape) / WIDTH, rand(2, WIDTH))


@example(*_LOOKUPS, context=batchrules.factored)
def factored_lookup(op, n):
    return _gradient(_LOOKUPS[op], rand(WIDTH, WIDTH), torch.randint(WIDTH, (2, 3)))


def _gradient(layer, weight, x):
    return Call(lambda x: grad(lambda w: layer(w, x).sin().sum())(weight), x)
