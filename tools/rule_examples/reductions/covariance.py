import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.cov)
def weighted(op, n):
    return Call(op, rand(3, n), fweights=torch.randint(1, 5, (n,)), aweights=rand(n).exp())
