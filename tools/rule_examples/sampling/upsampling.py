from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand

NEAREST = [getattr(aten, f"_upsample_nearest_exact{rank}d") for rank in (1, 2, 3)]
BACKWARDS = [getattr(aten, f"_upsample_nearest_exact{rank}d_backward") for rank in (1, 2, 3)]


def sizes(op, n):
    """The spatial sizes before and after."""
    rank = 1 if "1d" in op.name() else 3 if "3d" in op.name() else 2
    before = [[n * n // 4], [n // 2, n // 2], [2, n // 2, n // 4]][rank - 1]
    return before, [size * 3 // 2 + 1 for size in before]


def corners(op):
    return [False] if "lanczos" in op.name() else []


@example(*(op.default for op in NEAREST), aten._upsample_lanczos2d_aa.default)
def to_size(op, n):
    before, after = sizes(op, n)
    return Call(op, rand(2, 2, *before), after, *corners(op))


@example(*(op.vec for op in NEAREST), aten._upsample_lanczos2d_aa.vec)
def by_factor(op, n):
    before, _ = sizes(op, n)
    return Call(op, rand(2, 2, *before), None, *corners(op), [1.5] * len(before))


@example(*BACKWARDS, aten._upsample_lanczos2d_aa_backward)
def gradient(op, n):
    before, after = sizes(op, n)
    return Call(op, rand(2, 2, *after), after, [2, 2, *before], *corners(op))


@example(aten.upsample_nearest2d.default, aten._upsample_nearest_exact2d.default)
def doubled(op, n):
    return Call(op, rand(2, 2, n // 2, n // 2), [n, n])


@example(aten.upsample_nearest2d_backward.default, aten._upsample_nearest_exact2d_backward.default)
def gradient_of_doubled(op, n):
    return Call(op, rand(1, 2, n, n), [n, n], [1, 2, n // 2, n // 2], 2.0, 2.0)
