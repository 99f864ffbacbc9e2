from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.unfold_backward)
def overlapping(op, n):
    return Call(op, rand(n, n // 2, 3), [n, n + 1], 1, 3, 2)


@example(aten.unfold_backward)
def with_gaps(op, n):
    return Call(op, rand(n // 2, n, 2), [3 * n // 2, n], 0, 2, 3)


@example(aten.unfold_backward)
def long_windows(op, n):
    return Call(op, rand(n + 1, n), [2 * n], -1, n, 1)


@example(aten.unfold_backward)
def long_steps(op, n):
    return Call(op, rand(n, 40, 1).mT, [16 * n + 27, 1], 0, 40, 16)
