"""The probes and the fuzzer find faults that are planted in a rule."""

import pytest
import torch

import batchrules
from batchrules import Batched
from batchrules.authoring import ask, aten, outside_transforms, peel
from tests.helpers import rand, registered
from tools.fuzz.programs import Link, Program
from tools.fuzz.transforms import Derivative, Vmap
from tools.fuzz.verdict import Fault, Verdict, judge
from tools.probes import PROBES, harm_in
from tools.rule_examples import Call, Example

OP = aten.sin.default


def as_cosine(x):
    return (x - torch.pi / 2).cos()


def ignores_no_grad(x):
    with torch.enable_grad():
        return x.sin()


def looks_at_all_slices(x):
    return as_cosine(x) if ask.extremes(x.abs())[0] == 0 else x.sin()


def keeps_the_example(x):
    *_, plain = peel(x)
    with outside_transforms():
        first = plain.flatten().tolist()[0]
    return x.sin() + (first - x.flatten()[:1].sum()) * 1e-3


def copies_many_times(x):
    return x.expand(50, *x.shape).clone()[0].sin()


def refuses_complex(x):
    return x.float().sin() if x.is_complex() else NotImplemented


PLANTED = {
    "no_grad": ignores_no_grad,
    "formulas": looks_at_all_slices,
    "tangents": lambda x: x.sin().detach(),
    "layouts": lambda x: x.sin().mT.contiguous().mT,
    "constants": copies_many_times,
    "accuracy": lambda x: (x.sin() + 1000) - 1000,
    "memory": copies_many_times,
    "tracers": keeps_the_example,
    "empty_batches": lambda x: x.reshape(-1).sin().view(x.shape),
    "other_tensors": refuses_complex,
}


@pytest.mark.parametrize("kind", PLANTED)
def test_a_probe_finds_its_kind(kind):
    example = Example(OP, lambda op, n: Call(op, rand(n, n)), None)
    assert not harm_in(example, kind)
    with registered(batchrules.rewrite(OP), PLANTED[kind]):
        assert harm_in(example, kind)


def test_the_probe_of_overlaps_finds_one(monkeypatch):
    example = Example(aten.lerp_.Scalar, lambda op, n: Call(op, rand(n), rand(n), 0.5), None)
    assert not harm_in(example, "overlaps")
    monkeypatch.setattr("batchrules.core.overlap.refuse", lambda *args: None)
    assert harm_in(example, "overlaps")


def test_the_probe_of_later_writes_finds_a_saved_operand():
    example = Example(aten.exp.default, lambda op, n: Call(op, rand(n)), None)
    assert not harm_in(example, "later_writes")
    with registered(batchrules.rewrite(aten.exp.default), lambda x: x.sinh() + x.cosh()):
        assert harm_in(example, "later_writes")


def test_the_probe_of_vectorized_hessians_finds_a_backward_that_reads_values():
    class Reads(torch.autograd.Function):
        forward = staticmethod(lambda x: x.clone())
        setup_context = staticmethod(lambda *_: None)
        backward = staticmethod(lambda ctx, grad: grad if grad.sum().item() else 0 * grad)

    example = Example(aten.tanh.default, lambda op, n: Call(op, rand(n)), None)
    assert not harm_in(example, "vectorized_hessians")
    with registered(batchrules.rewrite(example.op), lambda x: Reads.apply(x).tanh()):
        assert harm_in(example, "vectorized_hessians")


def test_every_probe_has_been_tried():
    assert set(PROBES) == {*PLANTED, "later_writes", "overlaps", "vectorized_hessians"}


def raises(x):
    raise RuntimeError("planted")


def mixes_slices(x):
    return Batched(x.move().sin() + 0 * x.value.sum())


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x: Batched(x.move().sin() * (1 + 1e-10)), "is off by"),
        (lambda x: Batched(x.move().sin().detach()), "is off by"),
        (lambda x: Batched(x.move().sin().mT.contiguous().mT), "a view cannot join"),
        (lambda x: Batched(x.move().sin().float()), "but torch.float64"),
        (mixes_slices, "changed the result of another"),
        (raises, "the rules make it raise"),
    ],
)
def test_the_fuzzer_finds(rule, message):
    stack = [Vmap(2, (0.0, None, None))]
    if "off" in message:
        stack.append(Derivative("grad", (0,)))
    program = Program(
        (Link("unfold"), Link("pointwise", 2)), (*stack,), (3, 3, 3), torch.float64, seed=2
    )
    assert judge(program) is Verdict.RIGHT
    with registered(batchrules.rule(OP), rule), pytest.raises(Fault, match=message):
        judge(program)
