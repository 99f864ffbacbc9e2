"""Whether the running torch has the private API that the rest of this package uses."""

import functools

import torch

from batchrules._torch import layers

RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
NEWEST_TESTED = (2, 16)

# Whether ``quantile`` finds its ranks in float64, and not in the dtype of its input.
HAS_WIDE_QUANTILE_RANKS = RELEASE >= (2, 14)

_REQUIRED = (
    "_C._ExcludeDispatchKeyGuard",
    "_C._ForceDispatchKeyGuard",
    "_C._dispatch_has_kernel_for_dispatch_key",
    "_C._dispatch_library",
    "_C._dispatch_tls_local_exclude_set",
    "_C._dispatch_tls_local_include_set",
    "_C._functorch._add_batch_dim",
    "_C._functorch._unwrap_batched",
    "_C._functorch._vmap_decrement_nesting",
    "_C._functorch._vmap_increment_nesting",
    "_C._functorch.get_interpreter_stack",
    "_C._functorch.maybe_current_level",
    "_C._functorch.pop_dynamic_layer_stack",
    "_C._functorch.push_dynamic_layer_stack",
    "_functorch.vmap.lazy_load_decompositions",
    "library.get_kernel",
)


def require_supported() -> None:
    """Raise one clear error if rules cannot run on this torch."""
    try:
        for path in _REQUIRED:
            functools.reduce(getattr, path.split("."), torch)
        _rehearse()
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise RuntimeError(
            f"batchrules does not support torch {torch.__version__}, whose private API differs "
            f"({error}). Nothing was installed. The newest tested release is "
            f"{NEWEST_TESTED[0]}.{NEWEST_TESTED[1]}."
        ) from error


def _rehearse() -> None:
    """Make the calls that a rule's kernel makes, so that a changed signature shows now."""
    value = torch.empty(1, device="meta")
    with layers.vmap_level(1) as level:
        _value, _dim = layers.unwrap(layers.wrap(value, 0, level), level)
        layers.run_below(layers.keys_below(keep_autocast=False), layers.current_level, (), {})
