from torch.func import jvp

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.clone)
def written_to_under_jvp(op, n):
    def push(x, t):  # Views go on sharing a tangent until they are cloned.
        return jvp(lambda x: op(x).sin_(), (x[1:],), (t[1:],))

    return Call(push, rand(n, n), rand(n, n))


@example(aten._has_same_storage_numel)
def temporary_written_to_under_jvp(op, n):
    return Call(lambda x, t: jvp(lambda x: (x + 1).sin_(), (x,), (t,)), rand(n, n), rand(n, n))
