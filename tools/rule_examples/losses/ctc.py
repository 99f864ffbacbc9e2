import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


def _problem(op, n):
    """Two sequences. The longest target is the same in every variation of the lengths."""
    frames, longest = n // 4 + 4, n // 16 + 2
    lengths = [frames, frames - 1], [longest, longest - 1]
    if op.name().endswith(".Tensor"):
        lengths = tuple(map(torch.tensor, lengths))
    return rand(frames, 2, n).log_softmax(-1), torch.randint(1, n, (2, longest)), *lengths


@example(aten.ctc_loss)
def padded_targets(op, n):
    log_probs, targets, input_lengths, target_lengths = _problem(op, n)
    return Call(lambda x, y, m: op(x, y, input_lengths, m), log_probs, targets, target_lengths)


@example(aten._ctc_loss)
def concatenated_targets(op, n):
    log_probs, targets, input_lengths, target_lengths = _problem(op, n)

    def losses(x, y, m):
        return op(x, y, m, target_lengths)[0]  # Unreached entries of the other result are junk.

    return Call(losses, log_probs, targets.flatten()[1:], input_lengths)


@example(aten._ctc_loss_backward)
def backward(op, n):
    problem = _problem(op, n)
    losses, paths = aten._ctc_loss(*problem)
    return Call(lambda grad, losses: op(grad, *problem, losses, paths, 0), rand(2), losses)
