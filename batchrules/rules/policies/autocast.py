"""Autocast as in eager mode, where an op is cast by its own policy and a kernel's parts are not.

Under vmap, PyTorch takes some ops apart before autocast sees them. The plumbing applies an op's
policy before any rule or rewrite of it, so merely having one is most of the cure.
"""

from typing import Any

from batchrules.authoring import Family, OpOverload, ask, aten, decompose, only, without_autocast

family = Family("autocast")

# matmul is called too often to pay for a rewrite that it does not need.
_COMPOSITES = [op for op in ask.autocast_composites() if op != aten.matmul.default]


# A rule is enough for these two, and cheaper: a rewrite is entered once per transform.
@family.rule(
    aten.addmm.default,
    aten.baddbmm.default,
    with_op=True,
    replaces="takes the op apart before autocast casts it",
    when=only.autocast,
)
@family.rewrite(*_COMPOSITES, with_op=True, when=only.autocast)
def cast_before_decomposing(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented


@family.rewrite(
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
    with_op=True,
    when=only.autocast,
)
def cast_as_one_op(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """PyTorch batches these kernels through other ops, which autocast would cast one by one."""
    with without_autocast():
        return op(*args, **kwargs)


@family.rewrite(
    aten._convolution_mode,
    aten.conv1d.padding,
    aten.conv2d.padding,
    aten.conv3d.padding,
    aten.cross_entropy_loss,
    aten.inner,
    aten.nll_loss_nd,
    aten.tensordot,
    with_op=True,
    when=only.autocast,
)
def cast_part_by_part(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Composites of the ops above. Left to vmap, their parts would not reach a rewrite."""
    return decompose(op, *args, **kwargs)
