from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.addmm.default)
def matrices(op, n):
    return Call(op, rand(n), rand(n, 8), rand(8, n), beta=0, alpha=2)


@example(aten.addmv)
def matrix_and_vector(op, n):
    return Call(op, rand(n), rand(n, n), rand(n), beta=0)


@example(aten.addbmm, aten.baddbmm.default)
def stacks(op, n):
    return Call(op, rand(n, n), rand(2, n, 4), rand(2, 4, n), beta=0)


def operands(op, n):
    build = {aten.addmm.default: matrices, aten.addmv.default: matrix_and_vector}.get(op, stacks)
    return build(op, n).tensors


@example(aten.addmv, aten.addbmm, aten.baddbmm.default)
def ignored_parameter(op, n):
    addend, *factors = operands(op, n)
    addend.requires_grad_()
    return Call(lambda *xs: op(addend, *xs, beta=0).detach(), *factors)


@example(aten.addmm.default, aten.addmv, aten.addbmm, aten.baddbmm.default)
def integers(op, n):
    return Call(op, *((9 * t).long() for t in operands(op, n)), beta=2.5, alpha=1.5)


@example(aten.linear)
def viewed_result(op, n):
    return Call(lambda *args: op(*args).view(2 * n * n), rand(n, 2, 8), rand(n, 8), rand(n))
