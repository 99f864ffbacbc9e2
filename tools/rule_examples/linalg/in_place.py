from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.addmm_, aten.addmv_, aten.addr_, aten.addbmm_, aten.baddbmm_)
def scaled_product(op, n):
    shapes = {
        aten.addmm_: [(n, n + 1), (n, n - 1), (n - 1, n + 1)],
        aten.addmv_: [(n,), (n, n + 1), (n + 1,)],
        aten.addr_: [(n, n + 1), (n,), (n + 1,)],
        aten.addbmm_: [(n, n + 1), (2, n, n - 1), (2, n - 1, n + 1)],
        aten.baddbmm_: [(2, n, n + 1), (2, n, n - 1), (2, n - 1, n + 1)],
    }
    return Call(op, *(rand(*shape) for shape in shapes[op.overloadpacket]), beta=0.5, alpha=2)


@example(aten.baddbmm_)
def long_inner_dim(op, n):
    return Call(op, rand(2, 2, 3), rand(2, 2, 4 * n), rand(2, 4 * n, 3))
