from torch.func import grad, jvp

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand

_FORWARDS = {
    aten.mse_loss_backward.default: aten.mse_loss,
    aten.huber_loss_backward.default: aten.huber_loss,
    aten.smooth_l1_loss_backward.default: aten.smooth_l1_loss,
}


@example(*_FORWARDS)
def hessian_vector_product(op, n):
    def product(x, y, vector):
        return jvp(grad(lambda x: _FORWARDS[op](x, y, 0).sum()), (x,), (vector,))[1]

    return Call(product, rand(n, n), rand(n, n), rand(n, n))
