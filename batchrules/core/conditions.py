"""What ``when`` takes: a condition on a call, of which C++ can often decide a part."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchrules.core.expressions import Expression, expression, joined
from batchrules.core.signature import Signature


class Check(NamedTuple):
    """A test in ``native/cpp/plumbing/gate.cpp``, and the fields of its ``Step``."""

    name: str
    slot: int = 0
    other: int = 0
    number: Any = 0


# A call passes if it passes each check of one row. So an empty row lets every call in,
# and no row none.
Rows = tuple[tuple[Check, ...], ...]
ALWAYS: Rows = ((),)


class Bound(NamedTuple):
    """A condition for one op. Each call for which it ``holds`` passes the ``rows``."""

    holds: Expression
    rows: Rows = ALWAYS


@dataclass(frozen=True)
class Condition:
    """Combines by ``&`` and ``|``, also with a function of the call's arguments."""

    bind: Callable[[Signature], Bound]

    def __and__(self, other: When) -> Condition:
        def bind(sig: Signature) -> Bound:
            (first, rows), (second, more) = self.bind(sig), bound(other, sig)
            both = tuple(row + rest for row in rows for rest in more)
            return Bound(joined("and", (first, second)), both)

        return Condition(bind)

    def __or__(self, other: When) -> Condition:
        def bind(sig: Signature) -> Bound:
            (first, rows), (second, more) = self.bind(sig), bound(other, sig)
            return Bound(joined("or", (first, second)), rows + more)

        return Condition(bind)

    def __rand__(self, other: When) -> Condition:
        return Condition(functools.partial(bound, other)) & self

    def __ror__(self, other: When) -> Condition:
        return Condition(functools.partial(bound, other)) | self

    def __bool__(self) -> bool:
        raise TypeError("conditions combine by & and |, and not by 'and' and 'or'")


When = Condition | Callable[..., Any]


def bound(when: When, sig: Signature) -> Bound:
    if isinstance(when, Condition):
        return when.bind(sig)
    return Bound(expression("{}(*args, **kwargs)", when))


def simple(holds: Expression, *checks: Check) -> Condition:
    """One that names no argument, and that C++ knows by any of these ``checks``."""
    return Condition(lambda _: Bound(holds, tuple((check,) for check in checks)))


def settled(answer: Callable[[], bool]) -> Condition:
    """One that holds for every call or for none. It is asked as each op gets its entry."""
    always, never = Bound(Expression("True")), Bound(Expression("False"), rows=())
    return Condition(lambda _: always if answer() else never)


class Switch:
    """A number that all threads share with C++, and the condition that it is not 0."""

    def __init__(self) -> None:
        self.state = ctypes.c_int64()
        # The gate keeps its checks for good, and with this one the number at that address.
        self.is_on = simple(expression("{}.value", self.state), Check("switched_on", number=self))

    def __index__(self) -> int:
        return ctypes.addressof(self.state)


# While on, every call counts as large, so that tests reach on small tensors what size turns away.
every_size = Switch()
