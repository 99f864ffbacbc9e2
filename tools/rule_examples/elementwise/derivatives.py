from torch.func import grad, jvp

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.hardsigmoid.default)
def hessian_vector_product(op, n):
    slopes = grad(lambda x: aten.hardsigmoid(x).square().sum())
    return Call(lambda x, vector: jvp(slopes, (x,), (vector,))[1], 3 * rand(n, n), rand(n, n))
