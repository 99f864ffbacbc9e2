"""Questions about a call, as Python source, so that all of an op's become one function.

Most calls concern no rule. Asked through nested closures, finding that out would cost several
times what entering Python does.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# The last two are for answers that several parts of an expression need: see ``once``.
_HEAD = "lambda args, kwargs, kinds=None, counts=None: "

Question = Callable[[Sequence[Any], dict[str, Any]], Any]


class Expression(NamedTuple):
    """Of ``args`` and ``kwargs``. Each ``{}`` in ``source`` stands for one of the ``constants``."""

    source: str
    constants: tuple[Any, ...] = ()

    def compiled(self) -> Question:
        return _maker(self.source, len(self.constants))(*self.constants)


def expression(template: str, *parts: Any) -> Expression:
    """``template``, with an expression or any other value in the place of each ``{}``."""
    given = [x if isinstance(x, Expression) else Expression("{}", (x,)) for x in parts]
    constants = itertools.chain.from_iterable(x.constants for x in given)
    return Expression(f"({template.format(*(x.source for x in given))})", tuple(constants))


def joined(operator: str, parts: Sequence[Expression]) -> Expression:
    return expression(f" {operator} ".join(["{}"] * len(parts)), *parts)


def once(name: str, value: Expression) -> Expression:
    """``value``, worked out only where the call first needs it."""
    return expression(f"({name} := {{}}) if {name} is None else {name}", value)


@functools.cache
def _maker(source: str, count: int) -> Callable[..., Question]:
    """Many ops ask the same of other constants, and compiling is slow."""
    names = [f"c{place}" for place in range(count)]
    code = f"lambda {', '.join(names)}: {_HEAD}{source.format(*names)}"
    return eval(compile(code, "<batchrules condition>", "eval"), {"__name__": __name__})
