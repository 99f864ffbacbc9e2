"""Attention on the CPU over short sequences or narrow heads, by the C++ kernels.

``python -m tools.benchmark --picks attention`` is the sweep behind the choice.
"""

from __future__ import annotations

from typing import Any

from batchrules import native
from batchrules.authoring import Batched, Family, aten, laid_out_like, only
from batchrules.rules.sizes import WORTH_PYTHON

family = Family("attention")

_IS_LARGE = native.BUILT & only.large(WORTH_PYTHON // 128)
# Beyond this many numbers in a head's keys, BLAS has products that are worth its set-up.
_MOST_NUMBERS = 64 * 64
# With fewer queries, most lanes are idle.
_FEWEST_QUERIES = 8


@family.rule(aten._scaled_dot_product_flash_attention_for_cpu, when=_IS_LARGE)
def short_attention(*args: Any, **options: Any) -> Any:
    call = _call(*args, **options)
    if call is None:
        return NotImplemented
    out, logsumexp = call.forward()
    return Batched(laid_out_like(args[0], out)), Batched(logsumexp)


@family.rule(aten._scaled_dot_product_flash_attention_for_cpu_backward, when=_IS_LARGE)
def short_attention_backward(
    grad: Batched,
    query: Batched,
    key: Batched,
    value: Batched,
    out: Batched,
    logsumexp: Batched,
    *args: Any,
    **options: Any,
) -> Any:
    call = _call(query, key, value, *args, **options)
    results = grad.move(), out.move(), logsumexp.move()
    if call is None or not (native.serves_directly(*results) and call.fits_results(*results)):
        return NotImplemented
    return tuple(map(Batched, call.backward(*results)))


def _call(
    query: Batched,
    key: Batched,
    value: Batched,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Batched | None,
    scale: float | None,
) -> native.attention.Call | None:
    operands = (x.value for x in (query, key, value, attn_mask) if x is not None)
    if dropout_p or not native.serves_directly(*operands):
        return None
    if attn_mask is not None and attn_mask.ndim not in (2, 4):
        return None
    mask = None if attn_mask is None else attn_mask.move(ndim=4)
    call = native.attention.Call(query.move(), key.move(), value.move(), mask, is_causal, scale)
    if not (call.fits() and native.lanes()):
        return None
    keys, features = key.shape[2:]
    return call if keys * features <= _MOST_NUMBERS and query.shape[2] >= _FEWEST_QUERIES else None
