import pytest
import torch
import torch.nn.functional as F
from torch.func import grad_and_value, jacrev, vmap
from torch.testing import assert_close

from batchrules import check, loop
from tests.helpers import needs_cuda, rand

FRAMES, CLASSES = 6, 5
INPUT_LENGTHS = torch.tensor([[6, 4], [5, 6], [2, 6]])
# The last slice's first target is too long for its input, so that its loss is infinite.
TARGET_LENGTHS = torch.tensor([[2, 1], [0, 3], [3, 0]])


def with_gradient(loss):
    """What ``grad_and_value`` returns, by plain autograd."""

    def run(logits, *args):
        logits = logits.detach().requires_grad_()
        value = loss(logits, *args)
        return torch.autograd.grad(value, logits)[0], value.detach()

    return run


def ctc(**options):
    def loss(logits, *args):
        losses = F.ctc_loss(logits.log_softmax(-1), *args, **options)
        return (losses * torch.arange(1, losses.numel() + 1, device=losses.device)).sum()

    return loss


def batch(target_shape=(2, 3)):
    labels = torch.randint(1, CLASSES - 1, (3, *target_shape))
    return rand(3, FRAMES, 2, CLASSES), labels, INPUT_LENGTHS, TARGET_LENGTHS


def assert_equals_eager(loss, args, in_dims=0):
    expected = loop(with_gradient(loss), in_dims)(*args)
    assert_close(vmap(loss, in_dims)(*args), expected[1])
    assert_close(vmap(grad_and_value(loss), in_dims)(*args), expected, equal_nan=True)


@pytest.mark.parametrize("target_shape", [(2, 3), (3,)], ids=["padded", "concatenated"])
@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_lengths_per_sample(reduction, zero_infinity, target_shape):
    loss = ctc(reduction=reduction, zero_infinity=zero_infinity, blank=CLASSES - 1)
    assert_equals_eager(loss, batch(target_shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_lengths_as_lists(reduction, dtype):
    logits, labels, *_ = batch()
    args = logits.to(dtype), labels.int(), [6, 5], [2, 0]
    assert_equals_eager(ctc(reduction=reduction), args, (0, 0, None, None))


def test_lengths_as_lists_under_grad_alone():
    logits, labels, *_ = batch()
    args = logits[0], labels[0], [6, 5], [2, 1]
    assert_close(grad_and_value(ctc())(*args), with_gradient(ctc())(*args))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_one_sequence_per_sample(reduction):
    logits, labels, input_lengths, _ = batch((2,))
    args = logits[:, :, 0], labels, input_lengths[:, 1], torch.tensor(2)
    check(lambda *args: F.ctc_loss(*args, reduction=reduction), *args, in_dims=(0, 0, 0, None))
    assert_equals_eager(ctc(reduction=reduction), args, (0, 0, 0, None))


def test_backward_outside_vmap():
    logits, *rest = batch()
    loss = ctc(zero_infinity=True)
    actual, _ = with_gradient(lambda *args: vmap(loss)(*args).sum())(logits, *rest)
    assert_close(actual, loop(with_gradient(loss))(logits, *rest)[0])


def test_jacobians_per_sample():
    def losses(logits, *args):
        return F.ctc_loss(logits.log_softmax(-1), *args, reduction="none", zero_infinity=True)

    def jacobian(logits, *args):
        return torch.autograd.functional.jacobian(lambda x: losses(x, *args), logits)

    args = batch()
    assert_close(vmap(jacrev(losses))(*args), loop(jacobian)(*args))


def test_empty_batch():
    gradient, value = vmap(grad_and_value(F.ctc_loss))(*(t[:0] for t in batch((3,))))
    assert (gradient.shape, value.shape) == ((0, FRAMES, 2, CLASSES), (0,))


def test_autocast_computes_in_float32():
    logits, *rest = batch()
    check(torch.autocast("cpu")(F.ctc_loss), logits.bfloat16(), *rest)


def test_padding_may_hold_any_label():
    logits, labels, input_lengths, target_lengths = batch()
    labels[torch.arange(3) >= target_lengths[..., None]] = -100
    assert_equals_eager(ctc(), (logits, labels, input_lengths, target_lengths))


@pytest.mark.parametrize("label", [-1, CLASSES])
def test_label_out_of_range_is_refused(label):
    logits, labels, *lengths = batch()
    labels[1, 1, 0] = label
    with pytest.raises(RuntimeError, match="not one of the classes"):
        vmap(ctc())(logits, labels, *lengths)


@pytest.mark.parametrize(
    ("target_shape", "input_lengths", "target_lengths"),
    [
        ((3,), INPUT_LENGTHS, torch.tensor([[2, 2], [1, 1], [2, 1]])),
        ((2, 3), INPUT_LENGTHS, TARGET_LENGTHS + 1),
        ((2, 3), INPUT_LENGTHS + 1, TARGET_LENGTHS),
        ((2, 3), INPUT_LENGTHS, TARGET_LENGTHS - 1),
        ((2, 3), INPUT_LENGTHS.double(), TARGET_LENGTHS),
        ((2, 3), INPUT_LENGTHS, TARGET_LENGTHS[:, :1]),
        ((1, 3), INPUT_LENGTHS, TARGET_LENGTHS),
    ],
    ids=["spill", "long target", "long input", "negative", "float", "few lengths", "few targets"],
)
def test_refuses_what_the_loop_refuses(target_shape, input_lengths, target_lengths):
    for mapper in (loop, vmap):
        with pytest.raises(RuntimeError):
            mapper(ctc())(*batch(target_shape)[:2], input_lengths, target_lengths)


@needs_cuda
def test_on_cuda():
    logits, *rest = batch()
    assert_equals_eager(ctc(zero_infinity=True), (logits.cuda(), *rest))
