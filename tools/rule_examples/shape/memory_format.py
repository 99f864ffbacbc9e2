import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten._to_copy, aten.clone, aten.ones_like, aten.zeros_like)
def images(op, n):
    return Call(op, rand(2, 3, n // 2, n // 2), memory_format=torch.channels_last)


@example(aten.full_like)
def volumes(op, n):
    return Call(op, rand(1, 2, 2, n // 2, n // 2), 7, memory_format=torch.channels_last_3d)


@example(aten.empty_like)
def filled_afterwards(op, n):
    x = rand(2, 3, n // 2, n // 2)
    return Call(lambda x: op(x, memory_format=torch.channels_last).copy_(x), x)


@example(aten.as_strided_)
def pooled_from_hwc(op, n):
    def pool(x):
        return torch.nn.functional.adaptive_avg_pool2d(x.contiguous().permute(0, 3, 1, 2), 1)

    return Call(pool, rand(2, n // 2, n // 2, 3))
