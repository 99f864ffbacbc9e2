from batchrules.authoring import aten
from tools.rule_examples import example
from tools.rule_examples.differentiated import derivative
from tools.rule_examples.distance.pairwise import points


@example(aten.cdist, aten._cdist_forward, aten._cdist_backward)
def cdist_derivative(op, n):
    forward = aten.cdist if "backward" in op.name() else op
    return derivative(op)(lambda *xs: forward(*xs, 1.0, None), *points(n // 2))


@example(aten.pdist, aten._pdist_forward, aten._pdist_backward)
def pdist_derivative(op, n):
    return derivative(op)(aten.pdist if "backward" in op.name() else op, points(n // 2)[0])
