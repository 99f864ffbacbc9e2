import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.narrow.Tensor)
def window(op, n):
    return Call(op, rand(n, n), 0, torch.tensor(n // 2), n // 2)
