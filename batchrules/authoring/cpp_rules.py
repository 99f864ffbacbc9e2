"""Rules written in C++. ``native/include/batchrules/export.h`` is the other half."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import dispatcher
from batchrules._torch.dispatcher import OpOverload
from batchrules.core import promotion, registry
from batchrules.core.batched import Batched
from batchrules.core.ops import overloads, suggest
from batchrules.core.registry import Function, Registration
from batchrules.core.results import map_batched
from batchrules.core.signature import items_at, signature

_INCLUDE = Path(__file__).parents[1] / "native" / "include"
_SHARED = -1


class CppRules:
    """What ``load_cpp`` returns."""

    def __init__(self, registrations: list[Registration]) -> None:
        self._registrations = registrations

    def remove(self) -> None:
        """Hand the ops back to what served them before. Removing twice is harmless."""
        for registration in self._registrations:
            registration.remove()


def load_cpp(*sources: str | os.PathLike[str], **options: Any) -> CppRules:
    """Compile C++ files that include ``<batchrules.h>``, and register their rules.

    ``options`` go to ``torch.utils.cpp_extension.load``, which needs a compiler and ninja, and
    keeps the build for next time. If one rule does not fit its op, none is registered.
    """
    namespace = _build([Path(source) for source in sources], options)
    names = (name for name in sorted(dispatcher.all_op_names()) if name.startswith(namespace))
    rules = [dispatcher.op_named(name) for name in names if "." not in name]
    if not rules:
        raise ValueError('found no rule to load: add BATCHRULES_RULE(function, "aten::op")')
    served = {rule: _ops_served_by(rule) for rule in rules}
    return CppRules(
        [registry.rule(*ops, with_op=True)(_in_python(rule)) for rule, ops in served.items()]
    )


def _build(sources: list[Path], options: dict[str, Any]) -> str:
    """Load the library. Its namespace follows the sources, so an edited file can load again."""
    from torch.utils import cpp_extension  # Slow to import.

    if not sources:
        raise TypeError("load_cpp() needs at least one source file")
    texts = [(str(source.resolve()), source.read_bytes()) for source in sources]
    key = texts, options, torch.__version__
    name = f"batchrules_{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    options = {"extra_cflags": ["-O2"], **options}
    options["extra_include_paths"] = [str(_INCLUDE), *options.get("extra_include_paths", ())]
    cpp_extension.load(name, list(map(str, sources)), is_python_module=False, **options)
    return f"{name}::"


def _ops_served_by(rule: OpOverload) -> list[OpOverload]:
    takes = _argument_types(rule)[2:]
    found = []
    for target in dispatcher.call_composite(dispatcher.op_named(f"{rule.name()}.targets")):
        candidates = overloads(target)
        if not candidates:
            raise ValueError(f"there is no op {target!r} to batch.{suggest(target)}")
        fitting = [op for op in candidates if _argument_types(op) == takes]
        if not fitting:
            raise TypeError(
                f"the parameters of C++ rule {_name_of(rule)!r}, ({', '.join(takes)}), do not fit "
                f"{signature(candidates[0]).text}. Every argument is passed, defaults too."
            )
        found += fitting
    return found


def _argument_types(op: OpOverload) -> list[str]:
    return [str(argument.type) for argument in dispatcher.schema(op).arguments]


def _name_of(rule: OpOverload) -> str:
    return rule.name().partition("::")[2]


def _in_python(rule: OpOverload) -> Function:
    def call(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        sig = signature(op)
        operands = list(items_at(sig.tensors, args, kwargs))
        dims = [x.dim if isinstance(x, Batched) and not x.is_shared else _SHARED for x in operands]
        batch_size = next(x.batch_size for x in operands if isinstance(x, Batched))
        values = map_batched(lambda x: x.value, (list(args), kwargs))
        plain, keywords = promotion.numbers_as_tensors(sig, *values)
        results = dispatcher.call_composite(rule, dims, batch_size, *plain, *keywords.values())
        if results is None:
            return NotImplemented
        unpacked = tuple(map(_unpack, results))
        return unpacked[0] if len(unpacked) == 1 else unpacked

    call.__name__ = _name_of(rule)
    return call


def _unpack(result: Any) -> Any:
    if not isinstance(result, list):
        return result
    is_pair = bool(result) and isinstance(result[0], Tensor)
    return Batched(*result) if is_pair else list(map(_unpack, result))
