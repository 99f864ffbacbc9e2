"""The stack of ``torch.func`` transforms, and the wrappers that each layer puts on tensors."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_C: Any = torch._C
_F: Any = torch._C._functorch

# What entering a vmap layer turns off, and a rule needs back.
SUSPENDED_BY_VMAP = (
    "ADInplaceOrView",
    "Batched",
    "Conjugate",
    "FuncTorchDynamicLayerFrontMode",
    "FuncTorchGradWrapper",
    "Functionalize",
    "Negative",
    "PythonTLSSnapshot",
    "Tracer",
    "ZeroTensor",
)
AUTOGRAD = ("AutogradFunctionality", "AutogradNestedTensor", "AutogradOther")
# Asking an enum of pybind11 for its name searches its members.
_KINDS = {kind.value: name for name, kind in _F.TransformType.__members__.items()}

current_level: Callable[[], int | None] = _F.maybe_current_level
# From a tensor and a level to the physical tensor and its batch dim, and back.
unwrap: Callable[[Tensor, int], tuple[Tensor, int | None]] = _F._unwrap_batched
wrap: Callable[[Tensor, int, int], Tensor] = _F._add_batch_dim


def transforms() -> list[str]:
    """The active transforms, outermost first: "Vmap", "Grad", "Jvp" or "Functionalize".

    A rewrite sees them all. A rule sees those outside the vmap that it serves.
    """
    return [_KINDS[layer.key().value] for layer in _F.get_interpreter_stack() or ()]


def under_vmap() -> bool:
    return "Vmap" in transforms()


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, from ``jvp`` or from ``torch.autograd.forward_ad``."""
    return has_dual_level() or "Jvp" in transforms()


def has_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0 and _C._is_fwd_grad_enabled()


def allows_reverse_only_function() -> bool:
    """Whether an ``autograd.Function`` that has no ``jvp`` can be applied."""
    return not in_forward_mode() and "Functionalize" not in transforms()


def peel(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, then what each transform's wrapper holds, down to the plain tensor."""
    yield tensor
    while _F.is_functorch_wrapped_tensor(tensor):
        tensor = _F.get_unwrapped(tensor)
        yield tensor


def plain(tensor: Tensor) -> Tensor:
    """The last of ``peel``."""
    while _F.is_functorch_wrapped_tensor(tensor):
        tensor = _F.get_unwrapped(tensor)
    return tensor


def batch_levels(tensor: Tensor) -> set[int]:
    """The levels of the vmaps that batch this tensor."""
    levels = set()
    while _F.is_functorch_wrapped_tensor(tensor):
        if _F.is_batchedtensor(tensor):
            levels.add(_F.maybe_get_level(tensor))
        tensor = _F.get_unwrapped(tensor)
    return levels


def is_differentiated(tensor: Tensor) -> bool:
    """Whether the innermost transform is a ``grad`` that wants this tensor's gradient."""
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    return is_tracked and _F.maybe_get_level(tensor) == current_level()


def derivatives(*tensors: Tensor | None) -> dict[int, str]:
    """The active transforms that differentiate a call on these, by level: "Grad" or "Jvp".

    A tangent from ``torch.autograd.forward_ad`` counts as that of a "Jvp" at level 0.
    """
    kinds = {layer.level(): _KINDS[layer.key().value] for layer in _F.get_interpreter_stack() or ()}
    if "Jvp" not in kinds.values() and in_forward_mode():
        kinds[0] = "Jvp"
    found: dict[int, str] = {}
    for layer in (t for tensor in tensors if tensor is not None for t in peel(tensor)):
        level = _F.maybe_get_level(layer) if _F.is_functorch_wrapped_tensor(layer) else 0
        kind = None if level in found else kinds.get(level)
        is_recorded = kind == "Grad" and layer.requires_grad and torch.is_grad_enabled()
        if is_recorded or (kind == "Jvp" and _has_tangent(layer, level)):
            found[level] = kinds[level]
    return found


def _has_tangent(tensor: Tensor, level: int) -> bool:
    """A tangent shows only while its own ``jvp`` is the innermost transform."""
    if level < (current_level() or 0):
        return without_innermost(_has_tangent, (tensor, level), {})
    is_dense = tensor.layout == torch.strided
    # A compiled graph enters the one dual level without telling Python.
    return is_dense and torch.autograd.forward_ad.unpack_dual(tensor, level=0).tangent is not None


def is_from_innermost_grad(tensor: Tensor) -> bool:
    """Whether the innermost transform is a ``grad``, and the tensor has passed through it."""
    return transforms()[-1:] == ["Grad"] and _F.maybe_get_level(tensor) == current_level()


def vmap_sizes() -> list[int]:
    """The batch size of each active vmap, outermost first."""
    stack = _F.get_interpreter_stack() or ()
    vmaps = (layer for layer in stack if layer.key() == _F.TransformType.Vmap)
    return [_F.CVmapInterpreterPtr(layer).batchSize() for layer in vmaps]


def batch_sizes(tensor: Tensor) -> dict[int, int]:
    """The batch size of each vmap that batches this tensor, by level."""
    return {
        _F.maybe_get_level(t): _F.get_unwrapped(t).size(_F.maybe_get_bdim(t))
        for t in peel(tensor)
        if _F.is_batchedtensor(t)
    }


def records_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd records a call on these. Batching hides that from ``requires_grad``."""
    given = (tensor for tensor in tensors if tensor is not None)
    return torch.is_grad_enabled() and any(t.requires_grad for x in given for t in peel(x))


def vmap_randomness() -> dict[int, str]:
    """The ``randomness`` of each active vmap, by its level."""
    stack = _F.get_interpreter_stack() or ()
    return {
        layer.level(): _F.CVmapInterpreterPtr(layer).randomness().name.lower()
        for layer in stack
        if layer.key() == _F.TransformType.Vmap
    }


def owns_dense_memory(plain: Tensor) -> bool:
    """False for sparse and nested tensors, and for subclasses that only wrap or pretend."""
    is_ordinary = not _C._dispatch_keys(plain).has(_C.DispatchKey.Python)
    return is_ordinary and plain.layout == torch.strided and not plain.is_nested


is_jit_tracing: Callable[[], bool] = _C._is_tracing


def has_values(tensor: Tensor) -> bool:
    """False for the fake and meta tensors that tracing runs on, and while a tracer records."""
    if _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None or is_jit_tracing():
        return False
    inner = plain(tensor)
    is_fake = type(inner) is not Tensor and torch._subclasses.fake_tensor.is_fake(inner)
    return not (inner.is_meta or is_fake)


def enter_vmap(batch_size: int, randomness: str) -> int:
    return _F._vmap_increment_nesting(batch_size, randomness)


def leave_vmap() -> None:
    _F._vmap_decrement_nesting()


class vmap_level:
    """A vmap without its wrapping. Not a generator, which Ctrl-C could leave to finish later."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size

    def __enter__(self) -> int:
        return _F._vmap_increment_nesting(self.batch_size, "error")

    def __exit__(self, *exception: object) -> None:
        _F._vmap_decrement_nesting()


@functools.cache
def keyset(*names: str) -> Any:
    keys = (_C.DispatchKeySet(_C._parse_dispatch_key(name)) for name in names)
    return functools.reduce(lambda a, b: a | b, keys)


@functools.cache
def autocast_keys() -> Any:
    return keyset(*(name for name in dir(_C.DispatchKey) if name.startswith("Autocast")))


@functools.cache
def autocast_bits() -> int:
    return autocast_keys().raw_repr()


class Keys(NamedTuple):
    """A thread's dispatch state, and the autocast keys that were turned off to make it."""

    include: Any
    exclude: Any
    paused_autocast: Any | None


_keys_below: dict[tuple[int, int, bool, bool], Keys] = {}


def keys_below(keep_autocast: bool) -> Keys:
    """The dispatch state of code just outside the innermost vmap."""
    include, exclude = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    inference = torch.is_inference_mode_enabled()
    state = (include.raw_repr(), exclude.raw_repr(), inference, keep_autocast)
    keys = _keys_below.get(state)
    if keys is None:
        include = include - keyset("FuncTorchVmapMode")
        exclude = exclude - keyset(*SUSPENDED_BY_VMAP, *(() if inference else AUTOGRAD))
        enabled = autocast_keys() - exclude
        if keep_autocast or not enabled.raw_repr():
            keys = Keys(include, exclude, None)
        else:
            keys = Keys(include, exclude | enabled, enabled)
        _keys_below[state] = keys
    return keys


def run_below(
    keys: Keys, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Call ``function`` as if outside the innermost vmap.

    Merely skipping the batching key would not do: each inner op would restore the caller's
    autocast state, and transforms and ``autograd.Function`` would fail.
    """
    with _C._ForceDispatchKeyGuard(keys.include, keys.exclude):
        return without_innermost(function, args, kwargs)


def without_innermost(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Call ``function`` with the innermost transform off the stack.

    PyTorch aborts if a layer is lost, and Ctrl-C can raise between any two bytecodes. So one C
    call both pops the layer and keeps it.
    """
    depth = _F.get_dynamic_layer_stack_depth()
    lifted: list[Any] = []
    try:
        lifted.extend(itertools.starmap(_F.pop_dynamic_layer_stack, [()]))
        result = function(*args, **kwargs)
        _F.push_dynamic_layer_stack(lifted[0])
        return result
    except BaseException:
        if lifted:  # This also drops the layers that ``function`` had no time to take off.
            while _F.get_dynamic_layer_stack_depth() >= depth:
                _F.pop_dynamic_layer_stack()
            _F.push_dynamic_layer_stack(lifted[0])
        raise


def one_level_down(function: Callable[..., Any], *args: Any) -> Any:
    """Call ``function`` as if outside the innermost transform, a ``grad`` or a ``jvp``."""
    layer = _F.peek_interpreter_stack()
    records, pushes = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()
    if layer.key() == _F.TransformType.Grad:
        records &= _F.CGradInterpreterPtr(layer).prevGradMode()
    else:
        pushes &= _F.CJvpInterpreterPtr(layer).prevFwdGradMode()
    with torch.set_grad_enabled(records), torch.autograd.forward_ad._set_fwd_grad_enabled(pushes):
        return without_innermost(function, args, {})


def resumed_autocast(keys: Keys) -> contextlib.AbstractContextManager[Any]:
    exclude = _C._dispatch_tls_local_exclude_set() - keys.paused_autocast
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), exclude)


def is_batching() -> bool:
    """False inside one of PyTorch's rules, whose ops are on physical tensors."""
    return not _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.FuncTorchBatched)


def is_in_pytorchs_rule() -> bool:
    return not is_batching() and _F.peek_interpreter_stack().key() == _F.TransformType.Vmap


def is_autocast_on() -> bool:
    return bool(autocast_bits() & ~_C._dispatch_tls_local_exclude_set().raw_repr())


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return _C._ExcludeDispatchKeyGuard(autocast_keys())


def without_batching() -> contextlib.AbstractContextManager[Any]:
    """Pass calls on to the next layer, for operands that the innermost vmap does not batch."""
    return _C._ExcludeDispatchKeyGuard(keyset("FuncTorchBatched"))
