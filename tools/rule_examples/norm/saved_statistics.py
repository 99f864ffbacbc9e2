import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.native_layer_norm_backward, aten.native_batch_norm_backward)
def recorded(op, n):
    x, weight = rand(n, n).requires_grad_(), rand(n).requires_grad_()
    if op is aten.native_layer_norm_backward.default:
        out = torch.layer_norm(x, [n], weight)
    else:
        out = torch.batch_norm(x, weight, None, None, None, True, 0.1, 1e-5, False)

    def pull_back(cotangent):
        grads = torch.autograd.grad(out, (x, weight), cotangent, create_graph=True)
        return [gradient.detach() for gradient in grads]

    return Call(pull_back, rand(n, n))
