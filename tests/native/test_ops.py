"""The kernels as custom ops: their checks, their registrations and their threads."""

import pytest
import torch

import batchrules
from batchrules.native import affine_grid, distance, sampling, statistics
from tests.helpers import coords, rand
from tests.native.helpers import on_more_threads

OPS = torch.ops.batchrules


def calls(n=3):
    """A valid call of each op, with one leading dim that some operands share."""
    x1, x2 = rand(2, n, 3), rand(1, n + 1, 3)
    across, within = torch.cdist(x1, x2, 3), torch.stack([torch.pdist(x, 3) for x in x1])
    image, grid, grad = rand(1, 2, 2, 3, 4), coords(2, 2, n, n, 2), rand(2, 2, 2, n, n)
    return {
        distance.cdist: (x1, x2, 3.0),
        distance.cdist_backward: (torch.randn_like(across), x1, x2, across, 3.0),
        distance.euclidean: (x1, x2),
        distance.euclidean_backward: (torch.randn_like(across), x1, x2, across),
        distance.pdist: (x1, 3.0),
        distance.pdist_backward: (torch.randn_like(within), x1, within, 3.0),
        sampling.grid_sample: (image, grid, 0, False),
        sampling.grid_gradient: (grad, image, grid, 0, False),
        sampling.grid_tangent: (image, grid, rand(1, 2, n, n, 2), 0, False),
        sampling.summed_image_gradient: (grad, grid, [3, 4], [-5], 0, False),
        affine_grid.theta_gradient: (grid, False),
        statistics.histc: (x1, 4, -1.0, 1.0),
    }


every_op = pytest.mark.parametrize("op", calls(), ids=lambda op: op.name)


def places_of_tensors(args):
    return [place for place, arg in enumerate(args) if isinstance(arg, torch.Tensor)]


def replaced(args, place, value):
    return *args[:place], value, *args[place + 1 :]


@every_op
def test_reference_equals_the_kernel(op):
    args = calls()[op]
    torch.testing.assert_close(op.reference(*args), op.overload(*args))


@every_op
def test_schema_and_fake_kernel_are_sound(op):
    torch.library.opcheck(op.overload, calls()[op], test_utils=["test_schema", "test_faketensor"])


@every_op
def test_batch_rule_equals_the_loop(op):
    batchrules.testing.check_rule(op.overload, *calls()[op])


@every_op
def test_other_dtypes_are_refused(op):
    args = calls()[op]
    halves = [arg.half() if isinstance(arg, torch.Tensor) else arg for arg in args]
    places = places_of_tensors(args)
    mixed = [replaced(args, place, args[place].float()) for place in places if len(places) > 1]
    for bad in [halves, *mixed]:
        with pytest.raises(RuntimeError, match="all float32 or all float64"):
            op.overload(*bad)


@every_op
def test_a_changed_size_or_rank_is_refused_or_means_what_it_does_to_aten(op):
    args, refusals = calls()[op], 0
    for place in places_of_tensors(args):
        shape = args[place].shape
        shapes = [(), shape[1:], (1, *shape)]
        shapes += [replaced(shape, dim, 5) for dim in range(len(shape))]
        for changed in (replaced(args, place, rand(*shape).abs()) for shape in shapes):
            try:
                result = op.overload(*changed)
            except RuntimeError as error:
                assert " expects " in str(error)
                refusals += 1
            else:
                torch.testing.assert_close(result, op.reference(*changed))
    assert refusals


@pytest.mark.parametrize("p", [-1.0, float("nan")])
def test_a_negative_norm_is_refused(p):
    with pytest.raises(RuntimeError, match="non-negative"):
        OPS.cdist(rand(2, 3), rand(2, 3), p)


@pytest.mark.parametrize(("width", "padding"), [(0, 0), (2**24 + 1, 0), (2, 3), (2, -1)])
def test_an_image_or_padding_that_cannot_be_sampled_is_refused(width, padding):
    with pytest.raises(RuntimeError, match="cannot sample"):
        OPS.grid_sample(rand(1).expand(1, 1, 2, width), coords(1, 2, 2, 2), padding, False)


def test_empty_operands_give_zeros_or_nothing():
    assert OPS.cdist(rand(0, 2, 3), rand(1, 4, 3), 1.0).shape == (0, 2, 4)
    assert OPS.cdist(rand(2, 0), rand(4, 0), 1.0).equal(torch.zeros(2, 4))
    assert OPS.pdist(rand(2, 0, 3), 1.0).shape == (2, 0)
    assert OPS.pdist_backward(rand(0), rand(1, 3), rand(0), 1.0).equal(torch.zeros(1, 3))
    no_points = rand(1, 1, 0, 2), rand(1, 0, 2, 2), [2, 2], [], 0, False
    assert OPS.grid_sample_image_backward(*no_points).equal(torch.zeros(1, 1, 2, 2))


def test_a_lazily_negated_operand_is_resolved():
    x1, x2 = rand(4, 3, dtype=torch.complex128).conj().imag, rand(5, 3)
    assert x1.is_neg()
    torch.testing.assert_close(OPS.cdist(x1, x2, 1.0), torch.cdist(x1, x2, 1))


def test_offsets_beyond_32_bits(tmp_path):
    """A sparse file stands for the memory, of which a few pages are touched."""
    far = 2**31 + 8
    memory = torch.from_file(str(tmp_path / "holes"), shared=True, size=far + 2)
    rows = memory.as_strided((2, 2), (far, 1)).copy_(torch.randn(2, 2))
    image, grid = rows[None, None], coords(1, 3, 3, 2).float()
    torch.testing.assert_close(OPS.cdist(rows, rows, 1.0), torch.cdist(rows, rows, 1))
    expected = torch.grid_sampler_2d(image.contiguous(), grid, 0, 0, False)
    torch.testing.assert_close(OPS.grid_sample(image, grid, 0, False), expected)


@every_op
def test_bits_do_not_depend_on_the_threads(op):
    args = calls(n=130)[op]
    on_more_threads(lambda: op.overload(*args))
