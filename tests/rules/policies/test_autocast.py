"""Under autocast, vmap gives the loop's dtypes, forward and backward."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.func import functional_call, vjp, vmap

import batchrules
from batchrules.testing.layouts import SLICES
from tests.models.helpers import weights
from tools.op_info import transforms
from tools.op_info.samples import Sample, all_ops, samples_of
from tools.op_info.trials import Trial, ways_to_batch
from tools.op_info.unbatchable import is_unbatchable

pytestmark = pytest.mark.filterwarnings("ignore")
autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16)

# These have no policy of their own, but PyTorch batches them through ops that have.
BUILT_ON_LISTED_OPS = {"addmv", "addr", "dot", "inner", "mv", "tensordot", "vdot"}
NORMS = {"batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"}


def swept_ops(device):
    names = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device}")
    listed = {name.removeprefix("aten::").split(".")[0] for name in names}
    wanted = listed | BUILT_ON_LISTED_OPS | NORMS | {"cross_entropy"}
    return [
        name
        for name, op in all_ops().items()
        if {op.aten_name, op.name.removeprefix("nn.functional.").replace(".", "_")} & wanted
        and torch.float32 in op.supported_dtypes("cpu")
        and not is_unbatchable(name)
    ]


def with_lower_precision(name, dtype):
    """The op's last samples, which use most options: in float32, with a lower input, all lower."""
    drawn = samples_of(name, torch.float32)
    full = [s for s in drawn if s.tensors and all(t.numel() and t.dim() for t in s.tensors)]
    for sample in {*full[-1:], *full[len(full) // 2 :][:1]}:
        for count in {0, 1, len(sample.tensors)}:
            lowered = Sample(name, sample.title, sample.call)
            lowered.tensors = [
                t.to(dtype) if i < count and t.dtype == torch.float32 else t
                for i, t in enumerate(sample.tensors)
            ]
            yield lowered


def dtypes(results):
    return [result.dtype for result in results]


@pytest.mark.parametrize("name", swept_ops("CPU"))
def test_dtypes_on_the_cpu(name):
    compared = 0
    for sample in with_lower_precision(name, torch.bfloat16):
        for transform in (transforms.VMAP, transforms.VMAP_VJP, transforms.COTANGENT):
            with autocast():
                try:
                    sample(*(t.clone() for t in sample.tensors))
                except RuntimeError:  # Eager refuses these dtypes.
                    break
                if transform.derivative and not sample.differentiable:
                    break
                # Equal slices, since variations of pivots and indices are not always valid.
                sample.versions = [[t] * SLICES for t in sample.tensors]
                comparison = transform.compare(sample)
                trial = Trial(sample, comparison, ways_to_batch(comparison)[0])
                expected, got = trial.in_loop(), trial.in_vmap()
            if not isinstance(expected, Exception):
                assert not isinstance(got, Exception), f"{transform.name} of {trial}: {got!r}"
                assert dtypes(got) == dtypes(expected), f"{transform.name} of {trial}"
                compared += 1
    assert compared


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a torch built for CUDA")
@pytest.mark.parametrize("name", swept_ops("CUDA"))
def test_dtypes_on_fake_cuda_tensors(name, request):
    def fakes(sample, *batch):
        return [torch.empty(*batch, *t.shape, dtype=t.dtype, device="cuda") for t in sample.tensors]

    samples = list(with_lower_precision(name, torch.float16))
    # torch.autocast would turn itself off without a GPU.
    torch.set_autocast_enabled("cuda", True)
    request.addfinalizer(lambda: torch.set_autocast_enabled("cuda", False))
    for sample in samples:
        with FakeTensorMode(allow_non_fake_inputs=True):
            try:
                expected = sample(*fakes(sample))
            except RuntimeError:  # Eager refuses these dtypes, or the op needs values.
                continue
            got = vmap(sample, randomness="different")(*fakes(sample, 2))
        assert dtypes(got) == dtypes(expected), str(sample)


@pytest.mark.parametrize("shape", [(2,), (5, 2), (4, 5, 2)])
def test_linear_computes_in_bfloat16(shape):
    # Small integers are exact in bfloat16.
    weight, bias, x = (torch.randint(-3, 4, s).float() for s in [(4, 2), (4,), (3, *shape)])
    with autocast():
        out = vmap(F.linear, (0, None, None))(x, weight, bias)
    torch.testing.assert_close(out, (x @ weight.T + bias).bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize("op", [torch.dot, torch.inner, lambda a, b: torch.mv(a[None], b)])
def test_an_op_without_a_policy_keeps_float32(op):
    with autocast():
        batchrules.check(op, torch.randn(3, 64), torch.randn(3, 64))


@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm(4),
        nn.GroupNorm(2, 4),
        nn.BatchNorm1d(4).eval(),
        nn.InstanceNorm1d(4, affine=True),
    ],
    ids=lambda norm: type(norm).__name__,
)
def test_norms_take_bfloat16_activations_and_float32_weights(norm):
    model = nn.Sequential(nn.Linear(2, 4), norm)

    def pull_back(x, cotangent):
        with autocast():
            out, pull = vjp(lambda params: functional_call(model, params, x), weights(model))
        return out, pull(cotangent)

    xs, cotangents = torch.randn(3, 5, 4, 2), torch.randn(3, 5, 4, 4).bfloat16()
    batchrules.check(pull_back, xs, cotangents, rtol=0.05, atol=0.1)
    batchrules.check(pull_back, xs[0], cotangents, in_dims=(None, 0), rtol=0.05, atol=0.1)
