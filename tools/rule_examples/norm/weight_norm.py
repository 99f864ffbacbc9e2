from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.rule_examples.differentiated import tangent_of


@example(aten._weight_norm, aten._weight_norm_interface)
def rows(op, n):
    return Call(op, rand(n, n + 1), rand(n, 1), 0)


@example(aten._weight_norm)
def under_jvp(op, n):
    g = rand(1, n)
    return tangent_of(lambda v: op(v, g, 1), rand(n, n))


@example(aten.norm_except_dim)
def norms(op, n):
    return Call(op, rand(n, 2, n // 2), 2, 1)


@example(aten._weight_norm_interface_backward, aten._weight_norm_differentiable_backward)
def columns_backward(op, n):
    v, g = rand(n + 1, n), rand(1, n)
    norms = v.norm(dim=0, keepdim=True)
    return Call(
        lambda grad, v: op(grad.contiguous(), v.contiguous(), g, norms, 1), rand(n + 1, n), v
    )
