import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand

_SUM, _MEAN, _MAX = range(3)


def _problem(n):
    return rand(n, n), torch.randint(n, (2 * n,)), torch.tensor([0, 1, 1, n])


@example(aten.embedding_bag.default, aten._embedding_bag)
def maximum(op, n):
    weight, indices, offsets = _problem(n)
    return Call(lambda w, i: op(w, i, offsets, False, _MAX), weight, indices)


@example(aten.embedding_bag.padding_idx, aten._embedding_bag_forward_only)
def padded_mean(op, n):
    weight, indices, offsets = _problem(n)
    return Call(lambda w, i: op(w, i, offsets, False, _MEAN, False, None, True, 1), weight, indices)


@example(aten.embedding_bag)
def gradient_past_an_inner_grad(op, n):
    weight, indices, offsets = _problem(n)
    options = [False, _MEAN, False, None, False] + [-1] * (op is aten.embedding_bag.padding_idx)

    def slope(weight, scale):
        return torch.func.grad(
            lambda s: (s * op(weight, indices, offsets, *options)[0]).sin().sum()
        )(scale)

    return Call(torch.func.grad(slope), weight, rand())


@example(aten._embedding_bag_backward)
def table_backward(op, n):
    weight, indices, offsets = _problem(n)
    output, *details = aten._embedding_bag(weight, indices, offsets)

    def run(grad, indices, scales):
        return op(grad, indices, offsets, *details, n, False, _SUM, False, scales, 1)

    return Call(run, torch.randn_like(output), indices, rand(2 * n))


@example(aten._embedding_bag_per_sample_weights_backward)
def per_sample_weights_backward(op, n):
    weight, indices, offsets = _problem(n)
    output, bag_of, _, _ = aten._embedding_bag(weight, indices, offsets)
    grad = torch.randn_like(output)
    return Call(lambda *tensors: op(*tensors, offsets, bag_of, _SUM, 1), grad, weight, indices)
