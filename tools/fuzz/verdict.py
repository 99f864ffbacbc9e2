"""Running one program every way, and saying whether the rules did it harm."""

import contextlib
import enum
import functools
import traceback
import warnings
from pathlib import Path

import torch

import batchrules
from batchrules.core import kernels
from tools.fuzz.formulas import FORMULAS, FUSED, PARTLY_FUSED
from tools.fuzz.transforms import Vmap
from tools.harm import joinable_dims, stock, tidy_after_errors
from tools.served import served

# How many times eager's own error a result may have, and how many roundings of its largest entry.
_TIMES_EAGER, _ROUNDINGS = 8, 8
_JITTERED_RUNS = 6
_REFUSALS = (RuntimeError, ValueError, IndexError)
# A kernel may lack a dtype, or take no strides, as conv_tbc's. A formula need not share that.
_LIMITS_OF_KERNELS = ("implemented for", "only supports", "view size is not compatible")
_RULES = Path(batchrules.__file__).parent / "rules"


class Verdict(enum.Enum):
    RIGHT = "right"
    ILL_CONDITIONED = "right, as far as eager agrees with itself when its inputs are rounded anew"
    REFUSED = "refused, as in the loop"
    NOT_REFUSED = "not judged: the loop refuses it, and neither stock nor the rules do so"
    NO_REFERENCE = "not judged: the loop lacks a kernel or a derivative"
    STOCK_RAISES = "raises in PyTorch's own code, with or without the rules"
    STOCK_IS_WRONG = "wrong in PyTorch's own code: it reaches no rule, and stock gives the same"


class Fault(AssertionError):
    pass


def judge(program):
    """The program's verdict, with the rules installed. Raises ``Fault`` if they fail it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _Trial(program).verdict()


class _Trial:
    def __init__(self, program):
        self.program, self.args = program, program.arguments()
        self.reached_a_rule = False

    def verdict(self):
        program, eager_layouts = self.program, []
        forward = program.body(watch=functools.partial(_note_layout, eager_layouts))
        try:
            program.looped(forward, with_derivatives=False)(*self.args)
        except _REFUSALS as error:
            return self._check_refusal(error)
        exact = self._looped(FORMULAS, [x.double() for x in self.args[:2]])
        if exact is None:
            return Verdict.NO_REFERENCE
        try:
            results, layouts, is_ours = self._run()
        except Exception as error:
            return self._blame(error)
        if not program.has_empty_batch:
            self._check_layouts(layouts, is_ours, eager_layouts)
        self._check_slices_stay_apart(results)
        try:
            return self._check_values(results, exact)
        except Fault:
            if not self.reached_a_rule and self._is_as_in_stock(results):
                return Verdict.STOCK_IS_WRONG
            raise

    def _is_as_in_stock(self, results):
        with stock(), contextlib.suppress(*_REFUSALS):
            pairs = zip(results, self._run()[0], strict=True)
            return all(torch.allclose(y, z, 0, 0, equal_nan=True) for y, z in pairs)
        return False

    def _run(self, args=None):
        """The results; and for each step, its result's layout and whether a rule served it."""
        layouts, is_ours = [], []

        def watch(y):
            is_ours.append(bool(seen))
            seen.clear()
            return _note_layout(layouts, y)

        with served() as seen, tidy_after_errors():
            results = self.program.transformed(self.program.body(watch=watch))(*args or self.args)
        self.reached_a_rule |= any(is_ours) or bool(seen)
        return results, layouts, is_ours

    def _looped(self, ops, floats=None, watch=lambda x: x):
        """None if plain autograd cannot take the derivatives."""
        program = self.program
        needs_duals = any(link.stops_only_gradients for link in program.chain)
        for by_duals in (True,) if needs_duals else (True, False):
            with contextlib.suppress(*_REFUSALS):
                looped = program.looped(program.body(ops, watch), by_duals)
                return looped(*floats or self.args[:2], self.args[2])
        return None

    def _check_refusal(self, refusal):
        if self.program.has_empty_batch or any(
            limit in str(refusal) for limit in _LIMITS_OF_KERNELS
        ):
            return Verdict.NO_REFERENCE
        try:
            self._run()
        except _REFUSALS:
            return Verdict.REFUSED
        with stock():
            try:
                self._run()
            except _REFUSALS as error:
                if str(error) == str(refusal):
                    raise Fault(
                        f"not refused, although the loop and stock raise: {error}"
                    ) from None
        return Verdict.NOT_REFUSED

    def _blame(self, error):
        """An error from within a rule is PyTorch's only if stock or the loop raises it too."""
        frames = traceback.extract_tb(error.__traceback__)
        is_from_rule = any(_RULES in Path(frame.filename).parents for frame in frames) or (
            frames[-1].filename == kernels.__file__ and frames[-1].line.startswith("raise")
        )
        if is_from_rule and self._looped(FUSED) is None:
            return Verdict.NO_REFERENCE
        with stock():
            try:
                self._run()
            except Exception as in_stock:
                if not is_from_rule or str(error) in (str(in_stock), self._error_of_loop()):
                    return Verdict.STOCK_RAISES
                # Both refuse to write slices into a shared tensor, each in its own words.
                if "cannot write in place" in str(error) and "not being vmapped" in str(in_stock):
                    return Verdict.STOCK_RAISES
                raise Fault(f"a rule raised {error!r}") from error
        raise Fault(f"stock runs this, and the rules make it raise {error!r}") from error

    def _error_of_loop(self):
        try:
            self.program.looped(self.program.body())(*self.args)
        except _REFUSALS as error:
            return str(error)
        return None

    def _check_layouts(self, layouts, is_ours, eager_layouts):
        """After a step that a rule served, each ``view`` must work that eager and stock allow."""
        for index, (ours, eager) in enumerate(zip(layouts, eager_layouts, strict=False)):
            if eager == ours:
                continue
            if is_ours[index] and not eager <= ours:
                in_stock = []
                with stock(), contextlib.suppress(Exception), tidy_after_errors():
                    watch = functools.partial(_note_layout, in_stock)
                    self.program.transformed(self.program.body(watch=watch))(*self.args)
                if len(in_stock) > index and (lost := eager & in_stock[index] - ours):
                    raise Fault(f"a view cannot join dims {sorted(lost)} after step {index}")
            return  # Later steps no longer start from the same layout.

    def _check_slices_stay_apart(self, results):
        vmap = self.program.stack[-1]
        if not (isinstance(vmap, Vmap) and vmap.size > 1):
            return
        poison = (0, torch.inf, torch.nan, 1e-6)[self.program.seed % 4]
        args = self.program.arguments()
        for x, dim in zip(args, vmap.dims([x.dim() for x in args]), strict=True):
            if dim is not None:
                x.select(dim, 0)[..., ::2] = poison if x.is_floating_point() else 0
        with contextlib.suppress(*_REFUSALS):  # The op may refuse such values.
            for before, after in zip(results, self._run(args)[0], strict=True):
                if not torch.isclose(before[1:], after[1:], 0, 0, equal_nan=True).all():
                    raise Fault(f"{poison} in one slice changed the result of another")

    def _check_values(self, results, exact):
        program = self.program
        eager = self._looped(FUSED)
        self._check_kinds(results, eager or results)
        # Beyond the first, eager's own derivatives may be wrong, and would excuse too much.
        ops = FUSED if eager and program.order < 2 else FORMULAS
        peers = [eager if ops is FUSED else self._looped(ops) or eager]
        if peers == [None]:
            return Verdict.NO_REFERENCE
        if self._mismatch(results, exact, peers) is None:
            return Verdict.RIGHT
        generator = torch.Generator().manual_seed(0)

        def jitter(x):
            noise = torch.randn(x.shape, generator=generator, dtype=torch.float64)
            return (x * (1 + 2 * torch.finfo(program.rounding).eps * noise)).to(x.dtype)

        others = (x for x in (FUSED, PARTLY_FUSED) if x is not ops and self._is_right(x, exact))
        for chosen in (ops, *others):
            for _ in range(_JITTERED_RUNS):
                floats = [*map(jitter, self.args[:2])]
                peers.append(self._looped(chosen, floats, jitter) or peers[0])
        if problem := self._mismatch(results, exact, peers):
            raise Fault(problem)
        return Verdict.ILL_CONDITIONED

    def _check_kinds(self, results, eager):
        for ours, theirs in zip(results, eager, strict=True):
            # Eager gives the half-precision result of renorm a float32 tangent.
            has_renorm = any(link.step == "renorm" for link in self.program.chain)
            dtypes = theirs.dtype, self.program.dtype if has_renorm else None
            if ours.shape != theirs.shape or ours.dtype not in dtypes:
                kinds = [f"{y.dtype}{list(y.shape)}" for y in (ours, theirs)]
                raise Fault(f"a result is {kinds[0]}, but {kinds[1]} in the loop")

    def _is_right(self, ops, exact):
        """Whether these ops have the right derivatives, so that their error is rounding."""
        wide = self._looped(ops, [x.double() for x in self.args[:2]]) or ()
        pairs = zip(wide, exact, strict=False)
        return wide and all(torch.allclose(y, z, 1e-7, 1e-7, equal_nan=True) for y, z in pairs)

    def _mismatch(self, results, exact, peers):
        eps = torch.finfo(self.program.rounding).eps
        for index, (ours, truth, *others) in enumerate(zip(results, exact, *peers, strict=True)):
            ours, truth, *others = (y.detach().double() for y in (ours, truth, *others))
            is_sure = functools.reduce(torch.logical_and, (y.isfinite() for y in (truth, *others)))
            if self.program.order and not is_sure.all():
                is_sure &= ours.isfinite()  # How far a NaN spreads depends on the formula.
            if not is_sure.any():
                continue
            errors = [float((y - truth)[is_sure].abs().max()) for y in (ours, *others)]
            scale = max(float(truth[is_sure].abs().max()), 1)
            if not errors[0] <= _TIMES_EAGER * max(errors[1:]) + _ROUNDINGS * eps * scale:
                return (
                    f"result {index} is off by {errors[0]:.3g}, and eager's by "
                    f"{max(errors[1:]):.3g}, at a scale of {scale:.3g}"
                )
        return None


def _note_layout(layouts, y):
    layouts.append(joinable_dims(y))
    return y
