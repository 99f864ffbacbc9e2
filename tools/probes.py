"""One probe for each kind of harm. It takes any call, and says what is wrong or returns None.

A probe compares with the loop. ``harm_in`` keeps what it finds only if stock PyTorch does better.
"""

import contextlib
import functools
import warnings

import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vjp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from batchrules import loop
from batchrules.authoring import peel
from tools import device
from tools.harm import joinable_dims, stock, tidy_after_errors, with_fallback
from tools.memory import peak_bytes
from tools.op_info.samples import Sample
from tools.rule_examples import SMALL
from tools.served import served

PROBES = {}
_MEDIUM = 48
_ERRORS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError)


class NoReference(Exception):
    """Eager itself does not take the call that a probe has made up."""


def probe(function):
    PROBES[function.__name__] = function
    return function


def harm_in(example, name):
    """What the probe ``name`` finds the rules to do worse than both the loop and stock."""
    with (example.context or contextlib.nullcontext)(), with_fallback(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ours = _findings(example, name)
        ours = {key: found for key, found in ours.items() if not isinstance(found, NoReference)}
        if not ours:
            return {}
        with stock():
            theirs = _findings(example, name, ours)
    # Where stock raises, a raise of ours is no harm, but a wrong answer still is.
    return {
        variant: problem
        for variant, problem in ours.items()
        if variant not in theirs or (_is_raise(theirs[variant]) and _is_wrong(problem))
    }


def _is_raise(problem):
    return isinstance(problem, Exception)


def _is_wrong(problem):
    return isinstance(problem, str) and problem.startswith("wrong")


def _findings(example, name, only=None):
    found = {}
    for variant, attempt in PROBES[name](example):
        if only is not None and variant not in only:
            continue
        device.seed(0)
        try:
            with tidy_after_errors():
                found[variant] = attempt()
        except (*_ERRORS, NoReference) as error:
            found[variant] = error
    return {variant: problem for variant, problem in found.items() if problem}


@contextlib.contextmanager
def _reference():
    try:
        with tidy_after_errors():
            yield
    except _ERRORS as error:
        raise NoReference from error


class _Subject:
    """An example as a function that writes to none of its tensors, and batches of those."""

    def __init__(self, example, size=SMALL):
        self.sample = Sample("", str(example), example.call(size))
        self.tensors = self.sample.tensors
        self.floats = [i for i, x in enumerate(self.tensors) if x.is_floating_point()]

    def __call__(self, *tensors):
        written = self.sample.written
        return self.sample(*(x.clone() if i in written else x for i, x in enumerate(tensors)))

    @functools.cached_property
    def is_derivative(self):
        with served() as seen:  # Outside vmap, only a transform within the call meets a rule.
            self(*self.tensors)
        return bool(seen) or "backward" in self.sample.title

    def batches(self, first=0, count=2):
        return [torch.stack(slices[first : first + count]) for slices in self.sample.versions]

    def of_one(self, position, tensors, function=None):
        """The inexact results, as a function of one tensor."""

        def partial(x):
            results = (function or self)(*tensors[:position], x, *tensors[position + 1 :])
            return [y for y in results if y.is_floating_point()]

        return partial


_subject = functools.cache(_Subject)


def _as_real(x):
    return torch.stack([x.real, x.imag]) if x.is_complex() else x


def _difference(got, expected):
    try:
        got, expected = ([*map(_as_real, ys)] for ys in (got, expected))
        wide = [[y.double() if y.is_floating_point() else y for y in ys] for ys in (got, expected)]
        bits = min((torch.finfo(y.dtype).bits for y in got if y.is_floating_point()), default=64)
        tolerance = {64: 1e-7, 32: 1e-4}.get(bits, 5e-2)
        torch.testing.assert_close(*wide, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError as error:
        return f"wrong: {error}"
    return None


@probe
def no_grad(example):
    """Nothing further out may record what ran in a ``no_grad`` block."""
    subject = _subject(example)

    def attempt(position, is_mapped):
        leaks = []

        def loss(*tensors):
            with torch.no_grad():
                results = subject(*tensors)
            fresh = (y for y in results if not y._is_view() and all(y is not x for x in tensors))
            leaks.extend(layer.grad_fn for y in fresh for layer in peel(y) if layer.grad_fn)
            return tensors[position].float().sum()

        tensors = subject.batches() if is_mapped else [x.clone() for x in subject.tensors]
        tensors[position].requires_grad_()
        (vmap(grad(loss, position)) if is_mapped else grad(loss, position))(*tensors)
        return leaks and f"wrong: {leaks[0].name()} was recorded"

    for position in subject.floats:
        for is_mapped in (False, True):
            yield (position, is_mapped), functools.partial(attempt, position, is_mapped)


@probe
def formulas(example):
    """Zeros or tiny values in one slice change no bit of another's result or gradient."""
    subject = _subject(example, 2 * SMALL)

    def attempt(position, function, value):
        batches = subject.batches()
        with _reference():  # The op may lack the gradient, or refuse such values.
            before = vmap(function)(*batches)
            batches[position][0].view(-1)[::3] = value
            after = vmap(function)(*batches)
        pairs = zip(before, after, strict=True)
        is_same = all(y[1].double().allclose(z[1].double(), 0, 0, True) for y, z in pairs)
        return not is_same and "wrong: the other slice changed"

    def loss(*tensors):
        return sum(y.sin().sum() for y in subject(*tensors) if y.is_floating_point())

    for position in subject.floats[:2]:
        for name, function in (("values", subject), ("gradients", grad(loss, (position,)))):
            for value in (0, 1e-6):
                yield (position, name, value), functools.partial(attempt, position, function, value)


@probe
def tangents(example):
    """A tangent that is given at all must be the transpose of the loop's gradient."""
    subject = _subject(example)

    def by_duals(function, primals, steps):
        with forward_ad.dual_level():
            duals = [*map(forward_ad.unpack_dual, function(forward_ad.make_dual(*primals, *steps)))]
        return [y for y, _ in duals], [torch.zeros_like(y) if t is None else t for y, t in duals]

    def attempt(position, push):
        batches = subject.batches()
        x, step = batches[position], torch.randn_like(batches[position])
        with _reference():
            leaf = x.clone().requires_grad_()
            results = subject.of_one(position, batches, loop(subject))(leaf)
            weights = [torch.randn_like(y) * y.requires_grad for y in results]
            total = sum((y * w).sum() for y, w in zip(results, weights, strict=True))
            expected = (torch.autograd.grad(total, leaf)[0] * step).sum()
        values, pushed = push(subject.of_one(position, batches, vmap(subject)), (x,), (step,))
        if _difference(values, [y.detach() for y in results]):
            raise NoReference  # Some modules compute another function while autograd records.
        got = sum((t * w).sum() for t, w in zip(pushed, weights, strict=True))
        return _difference([got], [expected.detach()])

    for position in subject.floats:
        if subject.tensors[position].dtype == torch.float64:
            for push in (jvp, by_duals):
                yield (position, push.__name__), functools.partial(attempt, position, push)


@probe
def overlaps(example):
    """Where the loop refuses a target that overlaps another operand, so must vmap."""
    subject = _subject(example)

    def attempt(target, other):
        def call(*tensors):
            tensors = list(tensors)
            a, b = tensors[target], tensors[other]
            memory = torch.cat([a.flatten(), b.flatten()])
            tensors[target] = memory[: a.numel()].view(a.shape)
            tensors[other] = memory[a.numel() - 1 : -1].view(b.shape)
            return subject.sample(*tensors) or memory

        try:
            loop(call)(*subject.batches())
        except _ERRORS as error:
            if "single memory location" in str(error):
                with contextlib.suppress(RuntimeError):
                    vmap(call)(*subject.batches())
                    return "not refused"
        return None

    for target in subject.sample.written:
        for other, x in enumerate(subject.tensors):
            if other != target and x.dtype == subject.tensors[target].dtype and x.numel():
                yield (target, other), functools.partial(attempt, target, other)


def _column_major(x, start=0):
    order = [*range(start), *reversed(range(start, x.dim()))]
    return x.permute(order).contiguous().permute(order)


@probe
def layouts(example):
    """Each ``view`` of a result that eager allows must work."""
    subject = _subject(example)

    def attempt(arrange, transform):
        seen = []

        def call(*tensors):
            results = subject(*tensors)
            seen.append([joinable_dims(y) for y in results])
            return [y for y in results if y.is_floating_point()] or results

        batches = [arrange(x, 1) for x in subject.batches()]
        with _reference():
            call(*(x[0] for x in batches))
        transform(call, batches)
        lost = [sorted(a - b) for a, b in zip(*seen, strict=True)]
        return any(lost) and f"a view cannot join the dims {lost}"

    def differentiated(derivative):
        def transform(call, batches):
            tensors, position = [x[0] for x in batches], subject.floats[0]
            derivative(subject.of_one(position, tensors, call), tensors[position])

        return transform

    def sharing(position):
        def transform(call, batches):
            dims = tuple(None if i == position else 0 for i in range(len(batches)))
            pairs = zip(batches, dims, strict=True)
            vmap(call, dims)(*(x[0] if dim is None else x for x, dim in pairs))

        return transform

    transforms = {"vmap": lambda call, batches: vmap(call)(*batches)}
    if len(subject.tensors) > 1:
        transforms |= {f"sharing {i}": sharing(i) for i in range(min(len(subject.tensors), 3))}
    if subject.floats and not subject.is_derivative:  # Autograd promises no layout for those.
        transforms["vjp"] = differentiated(vjp)
        transforms["vjp(jvp)"] = differentiated(lambda f, x: vjp(lambda x: jvp(f, (x,), (x,)), x))
    for name, transform in transforms.items():
        for order, arrange in (("rows", lambda x, _: x), ("columns", _column_major)):
            yield (name, order), functools.partial(attempt, arrange, transform)


@probe
def later_writes(example):
    """What eager does not save for the backward may be overwritten after the call."""
    subject = _subject(example)

    def gradient(mapping, position):
        batches = subject.batches()
        leaf = batches[position].requires_grad_()
        operand = leaf.clone()
        results = subject.of_one(position, batches, mapping(subject))(operand)
        results = [y.clone() for y in results]  # One may be the operand, which the loop copies.
        operand.mul_(2)
        total = sum((y.sin().sum() for y in results), 0 * leaf.sum())
        return list(torch.autograd.grad(total, leaf))

    def attempt(position):
        with _reference():
            expected = gradient(loop, position)
        return _difference(gradient(vmap, position), expected)

    for position in subject.floats:
        yield position, functools.partial(attempt, position)


class _Work(TorchDispatchMode):
    """Counts the elements that kernels write."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.elements += sum(y.numel() for y in tree_leaves(results) if torch.is_tensor(y))
        return results


@probe
def constants(example):
    """A call that no transform concerns costs inside them what it costs outside."""
    subject = _subject(example, _MEDIUM)

    def work():
        tensors = [x.clone() for x in subject.tensors]
        with _Work() as count:
            subject.sample(*tensors)
        return count.elements

    def attempt():
        inside = []

        def function(x):
            inside.append(work())
            return x.sin().sum()

        with _reference():
            outside = work()
        vmap(torch.func.hessian(function))(torch.ones(2, 1))
        return inside[0] > 1.5 * outside + 100 and f"writes {inside[0]} elements, not {outside}"

    yield "vmap(hessian)", attempt


@probe
def accuracy(example):
    """In fewer bits, and with an offset, the error is about the loop's."""
    subject = _subject(example, 2 * SMALL)

    def error(got, exact):
        pairs = [(y, z) for y, z in zip(got, exact, strict=True) if z.is_floating_point()]
        errors = [
            ((y - z).nan_to_num(0, 0, 0).norm() / z.nan_to_num(0, 0, 0).norm()) for y, z in pairs
        ]
        return max((float(e) for e in errors if e.isfinite()), default=0)

    def attempt(dtype, offset):
        narrow = subject.batches()
        for position in subject.floats:
            narrow[position] = (narrow[position] + offset * (position == 0)).to(dtype)
        with _reference():
            exact = loop(subject)(*(x.double() if x.dtype == dtype else x for x in narrow))
            eager = error(loop(subject)(*narrow), exact)
        ours = error(vmap(subject)(*narrow), exact)
        is_worse = ours > 4 * eager + 2 * torch.finfo(dtype).eps
        return is_worse and f"wrong: the error is {ours:.2g}, and the loop's {eager:.2g}"

    if subject.floats and all(subject.tensors[i].element_size() > 2 for i in subject.floats):
        for variant in ((torch.float32, 1000), (torch.bfloat16, 0), (torch.float16, 0)):
            yield variant, functools.partial(attempt, *variant)


@probe
def memory(example):
    """With any one operand shared, or all strided, vmap holds about what all calls of the loop
    would hold at once. So it copies no shared operand for each slice."""
    subject, size = _subject(example, _MEDIUM), 16

    def attempt(shared, arrange):
        dims = tuple(None if i == shared else 0 for i in range(len(subject.tensors)))
        pairs = zip(subject.tensors, dims, strict=True)
        args = [x if dim is None else arrange(torch.stack([x] * size), 1) for x, dim in pairs]
        with _reference():
            first = [x if dim is None else x[0] for x, dim in zip(args, dims, strict=True)]
            looped = size * peak_bytes(lambda: subject(*first))
        ours = peak_bytes(lambda: vmap(subject, dims)(*args))
        given = sum(x.nbytes for x in args)
        return ours > 4 * (looped + given) and f"holds {ours} bytes, not {looped}"

    yield "strided", functools.partial(attempt, None, _column_major)
    for shared in range(min(len(subject.tensors), 3) * (len(subject.tensors) > 1)):
        yield shared, functools.partial(attempt, shared, lambda x, _: x)


@probe
def tracers(example):
    """A graph that is traced on one batch is right for another."""
    subject = _subject(example)

    def attempt(trace):
        with _reference():
            expected = loop(subject)(*subject.batches(2))
        graph = trace(lambda *xs: tuple(vmap(subject)(*xs)), subject.batches())
        got = list(graph(*subject.batches(2)))
        if not _difference(got, expected):
            return None
        # Some modules compute another function while a tracer records.
        looped = trace(lambda *xs: tuple(loop(subject)(*xs)), subject.batches(2))
        return _difference(got, list(looped(*subject.batches(2))))

    yield "make_fx", functools.partial(attempt, lambda f, xs: make_fx(f)(*xs))
    if hasattr(torch.jit, "trace"):  # It is gone in torch 2.16.
        yield (
            "jit",
            functools.partial(attempt, functools.partial(torch.jit.trace, check_trace=False)),
        )


@probe
def empty_batches(example):
    """Around or within another vmap, an empty batch gives the shapes and dtypes of any other."""
    subject = _subject(example)

    def attempt(sizes):
        with _reference():
            results = subject(*subject.tensors)
        nothing = [x.expand(*sizes, *x.shape).contiguous() for x in subject.tensors]
        with served() as seen:
            got = vmap(vmap(subject))(*nothing)
        if any(entry.family == "dynamic_shapes" for entry in seen):
            return None  # No slice says what the shape is.
        return _difference(got, [y.new_empty(*sizes, *y.shape) for y in results])

    for sizes in ((0, 2), (2, 0)):
        yield sizes, functools.partial(attempt, sizes)


@probe
def vectorized_hessians(example):
    """``is_grads_batched=True`` hands a backward the tensors of an older vmap."""
    subject = _subject(example)

    def attempt(position):
        function, x = subject.of_one(position, subject.tensors), subject.tensors[position]
        gradient = grad(lambda x: sum(y.sin().sum() for y in function(x)))
        with _reference():
            expected = torch.autograd.functional.jacobian(gradient, x)
        return _difference(
            [torch.autograd.functional.jacobian(gradient, x, vectorize=True)], [expected]
        )

    for position in subject.floats[: 0 if subject.is_derivative else 1]:
        yield position, functools.partial(attempt, position)


@probe
def other_tensors(example):
    """Rare dtypes, sparse operands, and slices without dims."""
    subject = _subject(example)

    def attempt(change, shared=None):
        with _reference():
            args = [change(i, x) for i, x in enumerate(subject.batches())]
            dims = tuple(None if i == shared else 0 for i in range(len(args)))
            expected = loop(subject, dims)(*args)
        return _difference(vmap(subject, dims)(*args), expected)

    def cast(dtype):
        return lambda i, x: (x * 3).to(dtype) if i in subject.floats else x

    def sparse(position):
        return lambda i, x: x[0].to_sparse() if i == position else x

    for dtype in (torch.float8_e4m3fn, torch.uint16, torch.int8, torch.bool, torch.complex64):
        if subject.floats and "eigvals" not in str(example):
            yield dtype, functools.partial(attempt, cast(dtype))
    for position in subject.floats[: 2 * (len(subject.tensors) > 1)]:
        yield f"sparse {position}", functools.partial(attempt, sparse(position), position)
    # These trust their caller with the shapes, and crash in eager mode too.
    if not any(name in str(example) for name in ("backward", "c10d", "_chunk_cat")):
        yield "0-d", functools.partial(attempt, lambda i, x: x.reshape(2, -1)[:, 0])
