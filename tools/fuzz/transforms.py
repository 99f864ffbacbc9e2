"""Each transform twice: from ``torch.func``, and from loops and plain autograd.

Both turn a function of ``(x, weights, numbers)`` that returns a tuple into another such function.
"""

import math
from dataclasses import dataclass

import torch
from torch.autograd import forward_ad


@dataclass(frozen=True)
class Vmap:
    size: int
    # Where each argument's batch dim lies, as a share of its rank. None if it is shared.
    places: tuple[float | None, ...]

    def dims(self, ranks):
        """The in_dims, from the ranks of the batched arguments."""
        pairs = zip(self.places, ranks, strict=True)
        return tuple(None if place is None else int(place * (rank - 1)) for place, rank in pairs)

    def apply(self, f):
        return lambda *args: torch.func.vmap(f, self.dims([x.dim() for x in args]))(*args)

    def plain(self, f):
        def looped(*args):
            dims = self.dims([x.dim() for x in args])

            def one_slice(x, dim, index):
                if dim is None:
                    return x
                return x.select(dim, index) if self.size else x.sum(dim) + 1

            results = [
                f(*map(one_slice, args, dims, [index] * 3)) for index in range(self.size or 1)
            ]
            return tuple(torch.stack(column)[: self.size] for column in zip(*results, strict=True))

        return looped


@dataclass(frozen=True)
class Derivative:
    # "grad", "vjp", "jacrev", "jvp" or "jacfwd"; or "backward", which is plain autograd.
    name: str
    # Of ``x``, of ``weights``, or of both.
    argnums: tuple[int, ...]

    @property
    def is_forward(self):
        return self.name in ("jvp", "jacfwd")

    def apply(self, f):
        if self.name == "backward":
            return self.plain(f)

        def derivative(*args):
            g, primals = self._partial(f, args)
            if self.name == "grad":
                return torch.func.grad(lambda xs: _dot(g(*xs)))(primals)
            if self.name == "jvp":
                results, tangents = torch.func.jvp(g, primals, _directions(primals))
                return *results, *tangents
            if self.name == "jacfwd":
                return _over_two(lambda ts: torch.func.jvp(g, primals, ts)[1], primals)
            results, pull_back = torch.func.vjp(g, *primals)
            if self.name == "jacrev":
                return _over_two(pull_back, results)
            return *results, *pull_back(_directions(results))

        return derivative

    def plain(self, f, by_duals=False):
        """Plain autograd has one level of duals. Any other tangent is a transposed gradient."""

        def along(turn, args):
            g, primals = self._partial(f, args)
            if by_duals:
                return _by_duals(g, primals, _directions(primals, turn))
            primals = tuple(x.view_as(x).requires_grad_() for x in primals)
            results = g(*primals)
            if not self.is_forward:
                return results, _pull_back(results, primals, _directions(results, turn))
            blanks = [torch.zeros(y.shape, dtype=y.dtype, requires_grad=True) for y in results]
            gradients = _pull_back(results, primals, blanks)
            return results, _pull_back(gradients, blanks, _directions(primals, turn))

        def derivative(*args):
            results, derivatives = along(0, args)
            if self.name.startswith("jac"):
                return tuple(map(torch.stack, zip(derivatives, along(1, args)[1], strict=True)))
            return derivatives if self.name == "grad" else (*results, *derivatives)

        return derivative

    def _partial(self, f, args):
        def g(*chosen):
            given = dict(zip(self.argnums, chosen, strict=True))
            return f(*(given.get(i, x) for i, x in enumerate(args)))

        return g, tuple(args[i] for i in self.argnums)


@dataclass(frozen=True)
class Functionalize:
    def apply(self, f):
        return torch.func.functionalize(f)

    def plain(self, f):
        return f


def _directions(like, turn=0):
    """Fixed tangents or cotangents, exact in every dtype. Slices share them."""

    def direction(x):
        steps = (torch.arange(math.prod(x.shape)) * (5 + 2 * turn) + turn) % 11 - 4.5
        return (steps / 4).to(x.dtype).view(x.shape)

    return tuple(map(direction, like))


def _dot(results):
    return sum((y * c).sum() for y, c in zip(results, _directions(results), strict=True))


def _over_two(linear, like):
    """A Jacobian's two rows or columns: only the directions are batched."""
    pairs = zip(_directions(like, 0), _directions(like, 1), strict=True)
    return torch.func.vmap(linear)(tuple(map(torch.stack, pairs)))


def _pull_back(results, inputs, cotangents):
    tracked = [(y, c) for y, c in zip(results, cotangents, strict=True) if y.requires_grad]
    found = [None] * len(inputs)
    if tracked:
        outputs, grads = zip(*tracked, strict=True)
        found = torch.autograd.grad(outputs, inputs, grads, create_graph=True, allow_unused=True)
    return _zeros_for_none(found, inputs)


def _by_duals(g, primals, tangents):
    with forward_ad.dual_level():
        duals = g(*map(forward_ad.make_dual, primals, tangents))
        results, pushed = zip(*map(forward_ad.unpack_dual, duals), strict=True)
    return results, _zeros_for_none(pushed, results)


def _zeros_for_none(found, like):
    pairs = zip(found, like, strict=True)
    return tuple(torch.zeros(x.shape, dtype=x.dtype) if y is None else y for y, x in pairs)
