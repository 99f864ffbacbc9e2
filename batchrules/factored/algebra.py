"""Sums, entrywise products, inner products and concatenations of stacks of one shape."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from batchrules.factored import terms
from batchrules.factored.stacks import Dense, Groups, Stack, unscaled, working_dtype
from batchrules.factored.sums import ENTRY_COST, Sum
from batchrules.factored.terms import Index, Lookup, Outer, Shared, Unfit

# The most entries that one weight's gradients may take, dense, on the way to their Gram matrix.
_MOST_FOR_GRAM = 2**24
# Waiting entrywise ops are done again by all that read their result, so few may pile up.
_DEEPEST = 2


class Product(Stack):
    """Entry by entry. It is nearly always about to be summed, over the entries or the samples."""

    def __init__(self, a: Stack, b: Stack) -> None:
        self.a, self.b = a, b
        self._resemble(a, b)
        self.depth += 1

    def take(self, rows: Index) -> Stack:
        return self._map(lambda stack: stack.take(rows))

    def pick(self, side: int, index: Tensor) -> Stack:
        return self._map(lambda stack: stack.pick(side, index))

    def transposed(self) -> Stack:
        return self._map(lambda stack: stack.transposed())

    def widened(self) -> Stack:
        return self._map(lambda stack: stack.widened())

    def dense(self) -> Tensor:
        values = self.a.dense().to(self.dtype)
        if (shared := _only_term(self.b)) and isinstance(shared, Shared):
            return values.mul_(shared.right).mul_(shared.left.view(-1, 1, 1, 1))
        return values.mul_(values if self.a is self.b else self.b.dense())

    def totals(self) -> Tensor:
        if self.a is self.b:
            return self.a.squares()
        if isinstance(self.a, Sum) and isinstance(self.b, Sum):
            return inner(self.a, self.b, self.count).flatten()
        return super().totals()

    def combine(self, weights: Tensor) -> Tensor:
        a, b = (term and term.to(self.dtype) for term in map(_only_term, (self.a, self.b)))
        if isinstance(a, Outer) and isinstance(b, Outer) and a.left.size(2) == b.left.size(2) == 1:
            product = Outer(a.left * b.left, a.right * b.right)
            return Sum([product], self.count, self.shape, self.device).combine(weights)
        if isinstance(a, Lookup) and self.a is self.b:
            samples, rows, entries = a.coalesced()
            weighted = weights[:, samples, None].to(self.dtype) * entries.square_()
            return self.zeros(len(weights), *self.shape).index_add_(2, rows, weighted[:, None])
        return super().combine(weights)

    def _map(self, function: Callable[[Stack], Stack]) -> Stack:
        a = function(self.a)
        return Product(a, a if self.a is self.b else function(self.b))


class Absolute(Stack):
    """For the norms that are spelt ``abs(g) ** 2``."""

    def __init__(self, base: Stack) -> None:
        self.base = base
        self._resemble(base)
        self.depth += 1

    def take(self, rows: Index) -> Stack:
        return Absolute(self.base.take(rows))

    def pick(self, side: int, index: Tensor) -> Stack:
        return Absolute(self.base.pick(side, index))

    def transposed(self) -> Stack:
        return Absolute(self.base.transposed())

    def widened(self) -> Stack:
        return Absolute(self.base.widened())

    def dense(self) -> Tensor:
        return self.base.dense().abs_()

    def squares(self) -> Tensor:
        return self.base.squares()


def add(a: Stack, b: Stack) -> Stack:
    if _is_zero(a) or _is_zero(b):
        return b if _is_zero(a) else a
    if isinstance(a, Groups) or isinstance(b, Groups):
        return _by_group(add, a, b)
    if a.depth or b.depth:
        raise Unfit
    a, b = _scale_absorbed(a), _scale_absorbed(b)
    if isinstance(a, Sum) and isinstance(b, Sum):
        return _cheaper_of(Sum(a.parts + b.parts, a.count, a.shape, a.device))
    return Dense(a.dense().to(working_dtype(a.dtype, b.dtype)).add_(b.dense()))


def fold(stack: Stack, count: int) -> Stack:
    return _cheaper_of(_scale_absorbed(stack).folded(count))


def multiply(a: Stack, b: Stack) -> Stack:
    if isinstance(a, Groups) or isinstance(b, Groups):
        return _by_group(multiply, a, b)
    (a, first), (b, second) = unscaled(a), unscaled(b)
    product: Stack
    if isinstance(a, Absolute) and isinstance(b, Absolute) and a.base is b.base:
        product = multiply(a.base, a.base)
    elif max(a.depth, b.depth) < _DEEPEST:
        product = Product(a, a if _are_equal(a, b) else b)
    else:
        raise Unfit
    for scale in (first, second):
        product = product if scale is None else product.scaled(scale)
    return product


def absolute(stack: Stack) -> Stack:
    if stack.depth >= _DEEPEST:
        raise Unfit
    return Absolute(stack)


def mapped(stack: Stack, basis: Tensor, on_left: bool) -> Stack:
    """Each matrix with its left or its right side taken to another basis, of shape (old, new)."""
    if isinstance(stack, Groups):
        return Groups([mapped(part, basis, on_left) for part in stack.parts], stack.places)
    base, scale = unscaled(stack)
    if not isinstance(base, Sum):
        raise Unfit
    groups, m, n = base.shape
    shape = (groups, basis.size(1), n) if on_left else (groups, m, basis.size(1))
    dtype = base.safe_dtype
    parts = [term.mapped(basis.to(dtype), on_left) for term in base.cast(dtype)]
    result = _cheaper_of(Sum(parts, base.count, shape, base.device))
    return result if scale is None else result.scaled(scale)


def side_sums(stack: Stack, of_rows: bool) -> Tensor | None:
    """The sum of each row or each column of each sample, if it has a sound closed form."""
    base, scale = unscaled(stack)
    sums = None
    if isinstance(base, Sum):
        ones = base.zeros(base.shape[2 if of_rows else 1], 1) + 1
        sums = mapped(base, ones, on_left=not of_rows).dense().flatten(1)
    elif isinstance(base, Product) and base.a is base.b and isinstance(base.a, Sum):
        sums = base.a.side_squares(of_rows)
    return sums if sums is None or scale is None else sums * scale[:, None]


def inner(a: Stack, b: Stack, pairs: int) -> Tensor:
    """As ``terms.inner``. A sample's product with itself is its guarded squared norm."""
    (a, first), (b, second) = unscaled(a), unscaled(b)
    if not _are_equal(a, b):
        result = _inner(a, b, pairs)
    elif pairs == a.count:
        result = a.squares().view(-1, 1, 1)
    else:
        result = _inner(a, a, pairs)
        result.diagonal(dim1=1, dim2=2).copy_(a.squares().view(pairs, -1))
    if first is not None:
        result = result * first.view(pairs, -1, 1)
    return result if second is None else result * second.view(pairs, 1, -1)


def joined(stacks: Sequence[Stack], places: Sequence[Tensor]) -> Stack:
    """The stack whose samples at ``places[i]`` are ``stacks[i]``. Like parts become one."""
    kinds: dict[object, list[tuple[Stack, Tensor]]] = {}
    for stack, rows in zip(stacks, places, strict=True):
        members = [(stack, rows)]
        if isinstance(stack, Groups):
            members = [(part, rows[own]) for part, own in stack.members()]
        for member in members:
            kinds.setdefault(_kind(member[0]), []).append(member)
    parts = [_concatenated([part for part, _ in alike]) for alike in kinds.values()]
    places = [torch.cat([rows for _, rows in alike]) for alike in kinds.values()]
    if len(parts) > 1:
        return Groups(parts, places)
    return parts[0] if bool((places[0].diff() > 0).all()) else parts[0].take(places[0].argsort())


def chosen(condition: Tensor, a: Stack, b: Stack) -> Stack:
    """Each sample from ``a`` where the condition holds, and otherwise from ``b``."""
    (base, first), (other, second) = unscaled(a), unscaled(b)
    if base is other and not (first is None and second is None):
        if_true, if_false = (1.0 if scale is None else scale for scale in (first, second))
        return base.scaled(torch.where(condition, if_true, if_false))
    sides = [(s, torch.where(mask)[0]) for s, mask in ((a, condition), (b, ~condition))]
    sides = [(stack, rows) for stack, rows in sides if len(rows)]
    return joined([stack.take(rows) for stack, rows in sides], [rows for _, rows in sides])


def _inner(a: Stack, b: Stack, pairs: int) -> Tensor:
    if isinstance(b, Groups) and not isinstance(a, Groups):
        return _inner(b, a, pairs).mT
    if isinstance(a, Groups):
        if pairs == 1:
            return a.gathered(lambda part, _: inner(part, b, 1)[0].double())[None]
        if pairs == a.count == b.count:
            return a.gathered(lambda part, rows: inner(part, b.take(rows), len(rows)).double())
        runs = (torch.arange(s.count, device=s.device).view(pairs, -1) for s in (a, b))
        return torch.cat([inner(a.take(i), b.take(j), 1) for i, j in zip(*runs, strict=True)])
    dtype = working_dtype(a.dtype, b.dtype)
    if isinstance(a, Sum) and isinstance(b, Sum) and not _dense_is_cheaper(a, b, pairs):
        return _inner_of_factors(a, b, pairs)
    if pairs == 1 and a is not b and isinstance(a, Dense) != isinstance(b, Dense):
        return b.project(a.values).T[None] if isinstance(a, Dense) else _inner(b, a, 1).mT
    left = _entries(a).to(dtype).reshape(pairs, a.count // pairs, -1)
    return left @ (left if a is b else _entries(b).to(dtype).reshape(pairs, -1, left.size(2))).mT


def _inner_of_factors(a: Sum, b: Sum, pairs: int) -> Tensor:
    dtype = working_dtype(a.dtype, b.dtype)
    # Two forms of one gradient give its squared norm, so this needs the same care.
    is_guarded = not any(isinstance(_only_term(stack), Shared) for stack in (a, b))
    if is_guarded and any(stack.measure.is_doubtful.any() for stack in (a, b)):
        dtype = torch.float64
    result = a.zeros(pairs, a.count // pairs, b.count // pairs).to(dtype)
    for x, y in itertools.product(a.cast(dtype), map(terms.spelt_out, b.cast(dtype))):
        # The products of all positions with all others are made for a few samples at a time.
        per_sample = math.prod(x.left.shape[1:3]) * math.prod(y.left.shape[:3:2])
        step = max(1, 4 * terms.chunk_size(a.device) // per_sample) if pairs == 1 else a.count
        for start in range(0, a.count, step):
            rows = slice(start, start + step)
            result[:, rows] += terms.inner(x.take(rows), y, pairs)
    if is_guarded:
        for i, j in itertools.product(a.fragile_samples(), b.fragile_samples()):
            (pair, row), (other, column) = divmod(i, result.size(1)), divmod(j, result.size(2))
            if pair == other and row == column:
                result[pair, row, column] = torch.sum(a.exact(i) * b.exact(j))
    return result


def _dense_is_cheaper(a: Sum, b: Sum, pairs: int) -> bool:
    """A Gram matrix from factors costs the square of the positions, for each pair of samples."""
    groups, m, n = a.shape
    products = a.count * b.count // pairs
    made = [a] if a is b else [a, b]
    by_factors = products * a.positions * b.positions * (m + n)
    by_entries = (products + sum(s.count * (s.positions + ENTRY_COST) for s in made)) * m * n
    return by_entries < by_factors and (a.count + b.count) * groups * m * n <= 2 * _MOST_FOR_GRAM


def _entries(stack: Stack) -> Tensor:
    return stack.values if isinstance(stack, Dense) else stack.dense()


def _is_zero(stack: Stack) -> bool:
    return isinstance(stack, Sum) and not stack.parts


def _are_equal(a: Stack, b: Stack) -> bool:
    return a is b or (isinstance(a, Sum) and isinstance(b, Sum) and a.equals(b))


def _only_term(stack: Stack) -> terms.Term | None:
    return stack.terms[0] if isinstance(stack, Sum) and len(stack.terms) == 1 else None


def _scale_absorbed(stack: Stack) -> Stack:
    base, scale = unscaled(stack)
    return base.times(scale) if isinstance(base, Sum) and scale is not None else stack


def _cheaper_of(stack: Stack) -> Stack:
    return Dense(stack.dense()) if isinstance(stack, Sum) and not stack.is_thin else stack


def _by_group(function: Callable[[Stack, Stack], Stack], a: Stack, b: Stack) -> Stack:
    if a is b and isinstance(a, Groups):
        return Groups([function(part, part) for part in a.parts], a.places)
    if isinstance(a, Groups):
        return joined([function(part, b.take(rows)) for part, rows in a.members()], a.places)
    assert isinstance(b, Groups)
    return joined([function(a.take(rows), part) for part, rows in b.members()], b.places)


def _kind(stack: Stack) -> object:
    """Stacks of one kind can be concatenated."""
    base, _ = unscaled(stack)
    if isinstance(base, Sum):
        return base.structure
    return Dense if isinstance(base, Dense) else id(stack)


def _concatenated(stacks: Sequence[Stack]) -> Stack:
    if len(stacks) == 1:
        return stacks[0]
    bases, scales = zip(*map(unscaled, stacks), strict=True)
    result: Stack
    if isinstance(bases[0], Sum):
        result = Sum.of_samples(bases)
    elif isinstance(bases[0], Dense):
        result = Dense(torch.cat([base.values for base in bases]))
    else:  # One stack, several times over.
        return stacks[0].take(
            torch.arange(bases[0].count, device=bases[0].device).repeat(len(bases))
        )
    if all(scale is None for scale in scales):
        return result
    ones = (base.zeros(base.count).double() + 1 for base in bases)
    return result.scaled(
        torch.cat([o if s is None else s for o, s in zip(ones, scales, strict=True)])
    )
