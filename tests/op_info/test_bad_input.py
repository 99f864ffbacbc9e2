"""What raises in the loop raises under vmap, and a bad index stays in its slice."""

import pytest
import torch

from batchrules.testing.layouts import SLICES
from tests.helpers import served
from tools.op_info.samples import all_ops, error_samples_of, main_dtype, samples_of
from tools.op_info.transforms import of_values
from tools.op_info.trials import Trial, ways_to_batch
from tools.op_info.unbatchable import is_unbatchable

pytestmark = pytest.mark.filterwarnings("ignore")

# Those whose eager kernels check their indices. The others would read out of bounds.
TAKE_INDICES = (
    "__getitem__",
    "gather",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_reduce.amax",
    "index_reduce.mean",
    "index_select",
    "nn.functional.cross_entropy",
    "nn.functional.embedding",
    "nn.functional.embedding_bag",
    "nn.functional.linear_cross_entropy.chunked",
    "nn.functional.max_unpool2d",
    "nn.functional.multi_margin_loss",
    "nn.functional.multilabel_margin_loss",
    "nn.functional.nll_loss",
    "put",
    "scatter",
    "scatter_add",
    "scatter_reduce.prod",
    "take",
    "take_along_dim",
)


def _is_in_this_torch(name):
    return "linear_cross_entropy" not in name or hasattr(
        torch.nn.functional, "linear_cross_entropy"
    )


def fault_in(trial):
    """PyTorch's own rules must raise where the loop does; ours must also raise the same type."""
    expected = trial.in_loop()
    with served() as our_rules:
        verdict, detail = trial.against(expected)
    if isinstance(expected, Exception) and not our_rules:
        verdict, detail = trial.against(Exception(expected))
    return None if verdict == "right" else detail


@pytest.mark.parametrize(
    "name",
    [name for name, op in all_ops().items() if op.error_inputs_func and not is_unbatchable(name)],
)
def test_error_inputs(name):
    for sample in error_samples_of(name):
        comparison = of_values(sample, [[tensor] * SLICES for tensor in sample.tensors], set())
        ways = ways_to_batch(comparison)
        for way in ways[:: max(len(ways) // 3, 1)]:
            trial = Trial(sample, comparison, way)
            # The error may be about strides or overlap, which batching does not keep.
            if isinstance(trial.in_loop(), Exception) and (fault := fault_in(trial)):
                pytest.fail(fault, pytrace=False)


@pytest.mark.parametrize("name", [name for name in TAKE_INDICES if _is_in_this_torch(name)])
def test_index_at_the_edge_of_one_slice(name):
    """The middle slice gets an index that is negative, or just past the end of some dim."""
    indexed = [
        (sample, position)
        for sample in samples_of(name, main_dtype(all_ops()[name]))
        for position, tensor in enumerate(sample.tensors[:3])
        if tensor.dtype == torch.int64 and tensor.numel() and not is_offsets(sample, tensor)
    ]
    assert indexed
    for sample, position in indexed[:: max(len(indexed) // 3, 1)]:
        sizes = {size for t in sample.tensors for size in (*t.shape, t.numel())}
        for index in sorted({-1, *sizes, *(-size - 1 for size in sizes)}):
            versions = [list(slices) for slices in sample.versions]
            versions[position][1] = versions[position][1].contiguous().clone()
            versions[position][1].view(-1)[-1] = index
            comparison = of_values(sample, versions, sample.written)
            ways = [way for way in ways_to_batch(comparison) if way[1][position].places != (None,)]
            for way in (ways[0], ways[-1]):
                if fault := fault_in(Trial(sample, comparison, way)):
                    pytest.fail(f"with the index {index}, {fault}", pytrace=False)


def is_offsets(sample, tensor):
    offsets = sample.call.kwargs.get("offsets")
    return offsets is not None and tensor.is_set_to(offsets)
