"""A named set of rules, which yield to PyTorch's own unless they say why not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from batchrules._torch import dispatcher
from batchrules._torch.dispatcher import OpOverload
from batchrules.authoring import backward_formulas, patterns
from batchrules.core import registry
from batchrules.core.conditions import When
from batchrules.core.ops import OpLike, overloads
from batchrules.core.registry import Decorator, Function, Kind, Registration


class Family:
    """Registers rules under a ``name`` that ``install(exclude=...)`` takes.

    These are rules to ship, and so outlive the torch and the libraries at hand. A rule leaves an
    overload alone if PyTorch has a rule for it, unless ``replaces`` says what is wrong with that
    one. A name such as "mylib::op" may be that of an op which is defined later.
    """

    def __init__(self, name: str) -> None:
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"a family's name is one word, such as 'pooling', but got {name!r}")
        self.name = name
        self._registrations: list[Registration] = []

    def rule(
        self,
        *ops: OpLike,
        replaces: str | None = None,
        with_op: bool = False,
        when: When | None = None,
        takes_empty_batch: bool = False,
    ) -> Decorator:
        """``batchrules.rule``. ``replaces`` completes the sentence "PyTorch's rule ..."."""
        if not (replaces is None or (isinstance(replaces, str) and replaces)):
            raise TypeError(
                f"replaces must say what is wrong with PyTorch's rule, got {replaces!r}"
            )
        options = {"with_op": with_op, "when": when, "takes_empty_batch": takes_empty_batch}
        return self._decorator("rule", ops, replaces=replaces, **options)

    def rewrite(self, *ops: OpLike, with_op: bool = False, when: When | None = None) -> Decorator:
        """``batchrules.rewrite``. It never yields, since it runs ahead of every batching rule."""
        return self._decorator("rewrite", ops, with_op=with_op, when=when)

    def pointwise(self, *ops: OpLike, replaces: str | None = None) -> None:
        """The op broadcasts its tensors and works element by element."""
        self.rule(*ops, replaces=replaces, with_op=True)(patterns.broadcast_batch)

    def in_place(self, *ops: OpLike, replaces: str | None = None) -> None:
        """The op broadcasts its other tensors to the first, and updates that element by element."""
        self.rule(*ops, replaces=replaces, with_op=True)(patterns.update_first)

    def takes_leading_dims(self, *ops: OpLike, ndim: int = 0, replaces: str | None = None) -> None:
        """The op works on the last ``ndim`` dims. Its tensors and results agree in those before."""
        pattern = functools.partial(patterns.add_leading_dim, ndim)
        self.rule(*ops, replaces=replaces, with_op=True)(pattern)

    def merges_into_first_dim(self, *ops: OpLike, replaces: str | None = None) -> None:
        """Every tensor, results too, has the same first dim, whose entries are independent."""
        self.rule(*ops, replaces=replaces, with_op=True)(patterns.merge_first_dim)

    def composite(
        self, *ops: OpLike, replaces: str | None = None, takes_empty_batch: bool = False
    ) -> None:
        """The op's C++ definition is in terms of ops that batch well.

        ``takes_empty_batch`` is for an op that would refuse the zeros that stand in for no slices.
        """
        self.rule(*ops, replaces=replaces, with_op=True, takes_empty_batch=takes_empty_batch)(
            patterns.by_definition
        )

    def decomposes(self, *ops: OpLike, replaces: str | None = None) -> None:
        """PyTorch's Python decomposition of the op is sound, and is in ops that batch well."""
        every = (op for target in ops for op in overloads(target))
        chosen = filter(dispatcher.python_decomposition, every)
        self.rule(*chosen, replaces=replaces, with_op=True)(patterns.by_decomposition)

    def per_sample_rule(
        self, *ops: OpLike, replaces: str | None = None
    ) -> Callable[[Function], Function]:
        """Decorate a function of one sample that computes the op in ops that batch well.

        Unlike a rewrite, it runs only for batched arguments, and the op keeps its own derivative.
        """

        def register(function: Function) -> Function:
            def run(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
                return patterns.per_sample(function, *args, **kwargs)

            run.__name__ = function.__name__
            self.rule(*ops, replaces=replaces, with_op=True)(run)
            return function

        return register

    def backward_formula(self, op: OpLike) -> Callable[[Function], Function]:
        """Decorate what the backward ``op`` computes, in differentiable ops and with its signature.

        It runs only where something differentiates the op, whose second argument must be an
        input of its forward.
        """

        def register(formula: Function) -> Function:
            pattern = functools.partial(backward_formulas.differentiable_backward, formula)
            self.rewrite(op, with_op=True, when=backward_formulas.MAY_BE_DIFFERENTIATED)(pattern)
            return formula

        return register

    def remove(self) -> None:
        """Remove all that was registered through this object."""
        while self._registrations:
            self._registrations.pop().remove()

    def _decorator(self, kind: Kind, ops: tuple[OpLike, ...], **options: Any) -> Decorator:
        decorator = registry.decorator(kind, ops, self.name, **options)

        def register(function: Function) -> Registration:
            self._registrations.append(decorator(function))
            return self._registrations[-1]

        return register
