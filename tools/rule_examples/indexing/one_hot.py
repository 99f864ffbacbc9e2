import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example


@example(aten.one_hot)
def labels(op, n):
    return Call(op, torch.randint(n, (n,)), n)
