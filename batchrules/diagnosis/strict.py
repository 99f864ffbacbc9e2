"""``strict``: a fallback is an error."""

import contextlib
from collections.abc import Iterator

from batchrules._torch import dispatcher
from batchrules.core import older_vmap
from batchrules.programs import plain_loop

_REFUSAL = "hit the vmap fallback which is currently disabled"
_WAY_OUT = (
    "batchrules.strict() forbids the loop over slices that stands in for a missing batching rule. "
    "Check that batchrules.install() was called; if so, write a @batchrules.rule for the op, or "
    "loop on purpose with batchrules.sequential."
)


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Make an op that vmap has no rule for raise a RuntimeError that names it.

    ``batchrules.vmap`` raises too, where it would run the plain loop. Works as a ``with`` block
    or a decorator, with the rules installed or not. While any thread is in such a block, it holds
    for all threads.
    """
    with dispatcher.fallback_disabled(), older_vmap.watched(), plain_loop.forbidden():
        try:
            yield
        except RuntimeError as error:
            if _REFUSAL in str(error) and _WAY_OUT not in str(error):
                error.args = (f"{error}\n{_WAY_OUT}",)
            raise
