import torch
import torch.nn.functional as F

from tools.rule_examples import Call, example, rand

if hasattr(F, "linear_cross_entropy"):
    import torch.nn.modules.linear_cross_entropy  # Defines the ops.


def chunked(n, reduction):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=n - 1, allow_retain_graph=True)
    x, weight, target = rand(n, 8), rand(n + 1, 8), torch.randint(n + 1, (n,))
    return Call(F.linear_cross_entropy, x, weight, target, reduction=reduction, options=options)


@example("torch_nn::_linear_cross_entropy_batch_chunked")
def mean(op, n):
    return chunked(n, "mean")


@example("torch_nn::_linear_cross_entropy_batch_chunked_no_reduction")
def per_row(op, n):
    return chunked(n, "none")
