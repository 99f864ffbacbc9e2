from torch.func import grad

from batchrules.authoring import aten
from tools.rule_examples import example, rand
from tools.rule_examples.differentiated import tangent_of


@example(aten.layer_norm, aten.batch_norm, aten.instance_norm)
def normalization_curvature(op, n):
    options = ([n],) if "layer" in op.name() else (*[None] * 4, True, 0.1, 1e-5, False)
    return tangent_of(grad(lambda x: op(x, *options).sin().sum()), rand(1, n, n))


@example(aten.group_norm)
def tangent_in_float16(op, n):
    return tangent_of(lambda x, w: op(x.half(), 2, w.half()), rand(2, n, n), rand(n))
