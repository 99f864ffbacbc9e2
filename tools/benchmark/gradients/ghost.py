"""Opacus's ghost clipping: one backward pass for the norms, and one for the clipped sum."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tools.benchmark.gradients.jobs import Run
from tools.benchmark.gradients.tasks import Task, Weights


def ghost_clipping(task: Task) -> Run:
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

    model = _adapted(task.model)
    wrapped = GradSampleModuleFastGradientClipping(model, loss_reduction="sum", strict=False)
    optimizer = torch.optim.SGD(model.parameters())
    options = {}
    if hasattr(model, "config"):  # Opacus needs a batch dim on every layer's input.
        options["position_ids"] = torch.arange(task.x.size(1)).repeat(len(task.x), 1)
    x = task.x.contiguous()

    def run() -> Weights:
        scores = task.logits(wrapped(x, **options))
        losses = F.cross_entropy(scores.flatten(0, -2), task.y.flatten(), reduction="none")
        per_sample = losses.view(len(task.x), -1).mean(1)
        DPTensorFastGradientClipping(wrapped, optimizer, per_sample, "sum").backward()
        found: dict[str, Tensor] = {
            name: weight.grad for name, weight in model.named_parameters(remove_duplicate=False)
        }
        optimizer.zero_grad()
        return {name: found[name] for name in task.weights}

    return run


def _adapted(model: nn.Module) -> nn.Module:
    """In training mode, which its hooks need, but with no dropout and no op in place."""
    from opacus.layers import DPLSTM

    model = copy.deepcopy(model)
    if isinstance(rnn := getattr(model, "rnn", None), nn.LSTM):
        model.rnn = DPLSTM(rnn.input_size, rnn.hidden_size, batch_first=True)
        model.rnn.load_state_dict(rnn.state_dict())
    for module in model.modules():
        is_leaf = next(module.parameters(recurse=False), None) is not None
        module.training = is_leaf
        if isinstance(module, nn.ReLU):
            module.inplace = False
    return model
