"""Autocast as in eager mode, where an op is cast by its own policy and a kernel's parts are not.

Under vmap, PyTorch takes some ops apart before autocast sees them. The plumbing applies an op's
policy before any rule or rewrite of it, so merely having one is most of the cure.
"""

from typing import Any

from batchrules._torch import dispatcher, layers
from batchrules._torch.dispatcher import OpOverload
from batchrules.core.ops import aten, overloads
from batchrules.core.registry import rewrite_for_each, rule_for_each


def _composites_with_a_policy() -> list[OpOverload]:
    names = (name for name in dispatcher.autocast_op_names() if name.startswith("aten::"))
    ops = (op for name in names for op in overloads(name if "." in name else f"{name}.default"))
    # matmul is called too often to pay for a rewrite that it does not need.
    return [op for op in ops if dispatcher.is_composite(op) and op != aten.matmul.default]


def _under_autocast(*args: Any, **kwargs: Any) -> bool:
    return layers.is_autocast_on()


# A rule is enough for these two, and cheaper: a rewrite is entered once per transform.
@rule_for_each(aten.addmm.default, aten.baddbmm.default, when=_under_autocast)
@rewrite_for_each(*_composites_with_a_policy(), when=_under_autocast)
def cast_before_decomposing(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented


@rewrite_for_each(
    aten._convolution.default,
    aten.addbmm,
    aten.addmv,
    aten.addr,
    aten.binary_cross_entropy_with_logits,
    aten.convolution,
    aten.dot,
    aten.index_copy,
    aten.mv,
    aten.trace,
    aten.vdot,
    when=_under_autocast,
)
def cast_as_one_op(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """PyTorch batches these kernels through other ops, which autocast would cast one by one."""
    with layers.without_autocast():
        return op(*args, **kwargs)


@rewrite_for_each(
    aten._convolution_mode,
    aten.conv1d.padding,
    aten.conv2d.padding,
    aten.conv3d.padding,
    aten.cross_entropy_loss,
    aten.inner,
    aten.nll_loss_nd,
    aten.tensordot,
    when=_under_autocast,
)
def cast_part_by_part(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Composites of the ops above. Left to vmap, their parts would not reach a rewrite."""
    return dispatcher.call_composite(op, *args, **kwargs)
