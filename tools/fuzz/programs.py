"""What a program is, how to run one, and the strategy that draws them."""

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from tools.fuzz.formulas import FUSED
from tools.fuzz.steps import POOL, STEPS, Operands
from tools.fuzz.transforms import Derivative, Functionalize, Vmap

_LONGEST_SIDE = 4
_CHOICES = 36


class Link(NamedTuple):
    step: str
    variant: int = 0
    # "no_grad", "autocast", or "constant" for a step on tensors that no transform has touched.
    mode: str = "plain"

    @property
    def stops_only_gradients(self):
        """Then a tangent is not the transpose of a gradient."""
        return self.mode == "no_grad" or self.step == "padded_embedding"


@dataclass(frozen=True)
class Program:
    """Its ``repr`` rebuilds it. ``stack`` is innermost first."""

    chain: tuple[Link, ...]
    stack: tuple[Vmap | Derivative | Functionalize, ...]
    shape: tuple[int, int, int]
    dtype: torch.dtype
    values: str = "normal"
    layout: str = "dense"
    seed: int = 0

    @property
    def order(self):
        return sum(isinstance(transform, Derivative) for transform in self.stack)

    @property
    def rounding(self):
        """The least exact dtype that the program computes in."""
        narrows = self.dtype == torch.float32 and self.uses("autocast")
        return torch.bfloat16 if narrows else self.dtype

    @property
    def has_empty_batch(self):
        return any(isinstance(transform, Vmap) and not transform.size for transform in self.stack)

    def uses(self, mode):
        return any(link.mode == mode for link in self.chain)

    def arguments(self):
        generator = torch.Generator().manual_seed(self.seed)
        shapes = [list(self.shape), [POOL], [POOL]]
        for vmap in (transform for transform in self.stack if isinstance(transform, Vmap)):
            for shape, dim in zip(shapes, vmap.dims([len(s) + 1 for s in shapes]), strict=True):
                if dim is not None:
                    shape.insert(dim, vmap.size)
        x, weights = (torch.randn(shape, generator=generator) for shape in shapes[:2])
        if self.values == "zeros":
            x, weights = (
                t * (torch.rand(t.shape, generator=generator) > 0.25) for t in (x, weights)
            )
        elif self.values == "infinity":
            x.view(-1)[-1:] = torch.inf
        elif self.values == "offset":
            x += 10
        x = x.to(self.dtype)
        if self.layout == "reversed":
            backwards = list(range(x.dim()))[::-1]
            x = x.permute(backwards).contiguous().permute(backwards)
        elif self.layout == "gaps":
            x = torch.stack([x, x], -1)[..., 0]
        return x, weights.to(self.dtype), torch.randint(840, shapes[2], generator=generator)

    def body(self, ops=FUSED, watch=lambda x: x):
        """The chain as a function. Each step's result passes through ``watch``."""
        generator = torch.Generator().manual_seed(self.seed)
        sizes = self.shape, (POOL,)
        fixed = [torch.randn(size, generator=generator).to(self.dtype) for size in sizes]
        fixed.append(torch.randint(840, (POOL,), generator=generator))

        def run(link, x, weights, numbers):
            with _context(link.mode, x):
                y = STEPS[link.step](x, Operands(weights, numbers, x.dtype, link.variant, ops))
            return _as_cuboid(watch(y))

        def chain(x, weights, numbers):
            for link in self.chain:
                if link.mode == "constant":
                    constant = run(link, *(t.to(x.dtype) for t in fixed[:2]), fixed[2])
                    x = x + constant.sin().mean()
                elif link.mode == "no_grad":
                    x = run(link, x, weights, numbers).sin() * x[:1, :1, :1]
                else:
                    x = run(link, x, weights, numbers)
            return (x.sin() if self.order else x,)

        return chain

    def transformed(self, body):
        for transform in self.stack:
            body = transform.apply(body)
        return body

    def looped(self, body, by_duals=True, with_derivatives=True):
        for transform in self.stack:
            if not isinstance(transform, Derivative):
                body = transform.plain(body)
            elif with_derivatives:
                body = transform.plain(body, by_duals and transform.is_forward)
                by_duals &= not transform.is_forward
        return body


def _context(mode, x):
    if mode == "autocast" and x.dtype == torch.float32:
        return torch.autocast("cpu")
    return torch.no_grad() if mode == "no_grad" else contextlib.nullcontext()


def _as_cuboid(x):
    x = x[(None,) * (3 - x.dim())]
    return x[(slice(_LONGEST_SIDE),) * 3] if max(x.shape) > _LONGEST_SIDE else x


def programs():
    """Each byte makes one choice, and a zero makes the simplest, so programs shrink well.

    A strategy for each choice would take half as long to draw a program as it takes to judge one.
    """
    return st.binary(min_size=_CHOICES, max_size=_CHOICES).map(_decode)


def _decode(choices):
    remaining = iter(choices)

    def pick(options):
        return options[next(remaining) * len(options) // 256]

    def link():
        modes = ["plain"] * 9 + ["no_grad", "no_grad", "autocast", "constant"]
        return Link(pick(list(STEPS)), pick(range(256)), pick(modes))

    def transform(is_outermost):
        places = pick([0.0, 0.0, 0.5, 1.0, None]), *(pick([None, None, 0.0, 1.0]) for _ in range(2))
        places = (0.0, None, None) if places == (None,) * 3 else places
        vmap, argnums = Vmap(pick([2] * 20 + [3, 3, 1, 0]), places), pick([(0,), (1,), (0, 1)])
        names = ["grad", "grad", "grad", "vjp", "jacrev", "jvp", "jvp", "jacfwd"]
        names += ["backward"] * 2 * is_outermost
        return pick([vmap] * 9 + [Derivative(name, argnums) for name in names] + [Functionalize()])

    depth = pick([1, 2, 2, 2, 3, 3])
    stack = [transform(0 < level == depth - 1) for level in range(3)][:depth]
    chain = [link() for _ in range(3)][: pick([1, 2, 2, 3])]
    if sum(isinstance(t, Derivative) and t.is_forward for t in stack) > 1:
        # The reference transposes a gradient for the second tangent.
        chain = [
            Link(link.step.removeprefix("padded_"), link.variant)
            if link.stops_only_gradients
            else link
            for link in chain
        ]
    return Program(
        tuple(chain),
        tuple(stack),
        tuple(pick([2, 2, 3, 3, 4, 4, 1]) for _ in range(3)),
        pick([torch.float64] * 5 + [torch.float32] * 4 + [torch.bfloat16, torch.float16]),
        pick(["normal"] * 4 + ["zeros", "zeros", "infinity", "offset"]),
        pick(["dense", "dense", "reversed", "gaps"]),
        pick(range(256)),
    )
