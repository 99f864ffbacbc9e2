"""Generated programs with branches, writes, random draws and nesting equal the loop."""

import os
import warnings
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import grad
from torch.testing import assert_close

import batchrules
from tests.helpers import rand
from tests.programs.helpers import Counted, plain_grad
from tests.programs.test_functions import Cube

EXAMPLES = 1000 if os.environ.get("BATCHRULES_ALL_SAMPLES") else 60
MOST_DRAWS = 4
DOUBLE = {"dtype": torch.float64}


@dataclass
class Frame:
    y: torch.Tensor
    argument: torch.Tensor
    state: dict
    vmap: object
    # The loop is given the numbers that vmap drew.
    given: torch.Tensor | None
    fresh: torch.Tensor = field(default_factory=lambda: torch.ones(3, **DOUBLE))
    draws: list = field(default_factory=list)

    def draw(self, fills):
        if len(self.draws) == MOST_DRAWS:
            return 0.5
        if self.given is not None:
            self.draws.append(self.given[len(self.draws)])
        else:
            self.draws.append(
                torch.empty((), **DOUBLE).uniform_() if fills else torch.rand((), **DOUBLE)
            )
        return self.draws[-1]


def inner_vmap(f):
    f.y = f.vmap(lambda entry: entry.sin() if entry > 0 else entry * f.y[0].tanh())(f.y)


def attempt(f):
    try:
        f.y = f.y * torch.linalg.cholesky(f.y[:1, None])[0].tanh()
    except torch.linalg.LinAlgError:
        f.y = f.y + 1


def normalize(f):
    rows = torch.stack([f.y, f.y.cos() + 2])
    f.y = torch.nn.functional.batch_norm(rows, *f.state["statistics"], training=True)[0] + f.y


def assign(change):
    return lambda f: setattr(f, "y", change(f))


STEPS = {
    "sin": assign(lambda f: f.y.sin() * 2),
    "roll": assign(lambda f: f.y.roll(int(f.y[0] > 0))),
    "select": assign(lambda f: f.y + f.y[f.y > 0].sum()),
    "pick": assign(lambda f: f.y - f.y[f.y.argmax()] / 2),
    "function": assign(lambda f: Cube.apply(f.y.tanh())),
    "draw": assign(lambda f: f.y + f.draw(False)),
    "fill": assign(lambda f: f.y * f.draw(True)),
    "read_fresh": assign(lambda f: f.y * f.fresh.clone()),
    "read_argument": assign(lambda f: f.y + f.argument),
    "read_total": assign(lambda f: f.y + f.state["total"].sin()),
    "write_fresh": lambda f: f.fresh.__setitem__(1, f.y[0]),
    "write_fresh_view": lambda f: f.fresh[1:].add_(f.y[:2]),
    "write_fresh_constant": lambda f: f.fresh.mul_(2),
    "write_argument": lambda f: f.argument.add_(f.y.detach()),
    "write_total": lambda f: f.state["total"].add_(f.y.detach()),
    "count": lambda f: f.state["count"].add_(1),
    "normalize": normalize,
    "inner_vmap": inner_vmap,
    "try": attempt,
}
CONDITIONS = {
    "sign": lambda f: f.y.sum() > 0,
    "order": lambda f: f.y[0] > f.y[1] + 0.1,
    "always": lambda f: f.y.abs().sum() >= 0,
    "chance": lambda f: f.draw(False) < 0.3,
}


def blocks(statements):
    return st.lists(statements, max_size=3)


statements = st.recursive(
    st.sampled_from(list(STEPS)),
    lambda inner: st.tuples(st.sampled_from(list(CONDITIONS)), blocks(inner), blocks(inner)),
    max_leaves=5,
)
programs = st.lists(statements, min_size=1, max_size=5)


def execute(block, frame):
    for statement in block:
        if isinstance(statement, str):
            STEPS[statement](frame)
        else:
            condition, if_true, if_false = statement
            execute(if_true if CONDITIONS[condition](frame) else if_false, frame)


def function_of(program, state, vmap):
    def fn(x, argument, given=None):
        frame = Frame(x * 1, argument, state, vmap, given)
        execute(program, frame)
        draws = torch.stack(
            frame.draws + [torch.zeros((), **DOUBLE)] * (MOST_DRAWS - len(frame.draws))
        )
        return (frame.y * frame.fresh).sin().sum(), draws

    return fn


def fresh_state():
    zeros = torch.zeros(3, **DOUBLE)
    return {"total": zeros + 0, "count": torch.tensor(0), "statistics": [zeros + 0, zeros + 1]}


def ours(fn):
    return batchrules.vmap(fn, randomness="different")


@pytest.mark.parametrize("way", ["values", "grad inside", "backward outside"])
@settings(max_examples=EXAMPLES)
@given(program=programs, batch=st.sampled_from([(1,), (5,), (40,), (3, 4)]), data=st.data())
def test_a_program_equals_the_loop(way, program, batch, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    chunk_size = data.draw(st.sampled_from([None, None, 3]))
    x, argument = rand(*batch, 3), rand(*batch, 3)
    state, expected_state, expected_argument = fresh_state(), fresh_state(), argument.clone()

    fn = function_of(program, state, ours)
    mapped = grad(fn, has_aux=True) if way == "grad inside" else fn
    for _ in batch:
        mapped = batchrules.vmap(mapped, randomness="different", chunk_size=chunk_size)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", batchrules.LoopWarning)
        found, draws = mapped(x.requires_grad_(way == "backward outside"), argument)
    if way == "backward outside":
        (found,) = torch.autograd.grad(found.sum(), x)

    plain = function_of(program, expected_state, batchrules.loop)
    looped = (plain_grad if way != "values" else lambda fn: fn)(lambda *args: plain(*args)[0])
    for _ in batch:
        looped = batchrules.loop(looped)
    assert_close(found, looped(x.detach(), expected_argument, draws))
    assert_close((argument, state), (expected_argument, expected_state))
    assert len(draws[draws > 0].unique()) == (draws > 0).sum()


@settings(max_examples=EXAMPLES)
@given(
    st.lists(
        st.sampled_from(sorted(STEPS.keys() - {"write_total", "inner_vmap", "select"})), max_size=4
    )
)
def test_a_program_with_few_ways_stays_batched(program):
    counted = Counted(function_of(program, fresh_state(), ours))
    ours(counted)(rand(400, 3), rand(400, 3))
    assert counted.calls < 40
