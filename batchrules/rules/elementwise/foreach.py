"""The ``_foreach_`` ops that optimizers and gradient clipping are made of. PyTorch raises for them.

Each is its single-tensor op, once per entry of the lists.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Batched, Family, OpOverload, aten, per_sample, refuse

family = Family("foreach")

NAMES: tuple[str, ...] = ("add", "sub", "mul", "div", "addcmul", "addcdiv", "lerp", "sqrt", "neg")
NAMES += ("clamp_min", "clamp_max")
_PACKETS = [getattr(aten, f"_foreach_{name}{end}") for name in NAMES for end in ("", "_")]


@family.rule(*_PACKETS, aten._foreach_norm, with_op=True)
def foreach(op: OpOverload, tensors: list[Batched], *args: Any, **kwargs: Any) -> Any:
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    columns = [_column(name, arg, len(tensors)) for arg in args]
    if any(len(column) != len(tensors) for column in columns):
        return refuse(op, tensors, *args, **kwargs)
    single = _single_op(name)
    rows = zip(tensors, *columns, strict=True)
    return per_sample(lambda rows: [single(*row, **kwargs) for row in rows], list(rows))


def _column(name: str, arg: Any, count: int) -> list[Any]:
    """What each entry gets of an argument. A tensor of the wrong shape gives nothing."""
    if not isinstance(arg, Batched):
        return arg if isinstance(arg, list) else [arg] * count
    if name.startswith("addc"):  # One factor for each entry.
        return per_sample(lambda x: list(x.unbind()), arg) if arg.ndim == 1 else []
    return [arg] * count if arg.ndim == 0 else []


def _single_op(name: str) -> Callable[..., Tensor]:
    if name == "norm":
        return lambda x, order, dtype: torch.linalg.vector_norm(x, order, dtype=dtype)
    method = getattr(Tensor, name)

    def scaled(x: Tensor, a: Tensor, b: Tensor, factor: Any) -> Tensor:
        if isinstance(factor, Tensor):
            return method(x, a * factor.to(x), b)
        return method(x, a, b, value=factor)

    return scaled if name.startswith("addc") else method
