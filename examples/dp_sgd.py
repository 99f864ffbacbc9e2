"""Differentially private SGD on an unmodified GRU, in one process or several.

    python examples/dp_sgd.py
    torchrun --standalone --nproc-per-node 2 examples/dp_sgd.py

Each process takes its share of the batch, computes per-sample gradients and clips them. One
all-reduce sums them. The noise is seeded so that runs can be compared; real use needs secret noise,
sampled batches and a privacy accountant.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap

import batchrules

STEPS, BATCH, LENGTH, FEATURES, WIDTH = 20, 32, 6, 4, 64
CLIP, NOISE, LEARNING_RATE = 1.0, 0.5, 0.5


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(FEATURES, WIDTH)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, sequence: Tensor) -> Tensor:
        return self.head(self.gru(sequence)[0][-1])


def next_batch() -> tuple[Tensor, Tensor]:
    """Sequences, and whether each sums to more than zero."""
    sequences = torch.randn(BATCH, LENGTH, FEATURES)
    return sequences, (sequences.sum((1, 2)) > 0).long()


def train(steps: int = STEPS) -> Classifier:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)  # Every process makes the same model, data and noise.
    model = Classifier()
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def loss(parameters: dict[str, Tensor], sequence: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(model, parameters, sequence), label)

    def clipped_gradient(sequence: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        gradients, value = grad_and_value(loss)(parameters, sequence, label)
        flat = torch.cat([gradient.flatten() for gradient in gradients.values()])
        return flat * (CLIP / flat.norm()).clamp(max=1), value

    for step in range(steps):
        sequences, labels = next_batch()
        share = sequences[rank::ranks], labels[rank::ranks]
        with batchrules.factored():  # The recurrent weight's gradients are never written out.
            gradients, losses = vmap(clipped_gradient)(*share)
        total = gradients.sum(0)
        if ranks > 1:
            dist.all_reduce(total)
        update = (total + NOISE * CLIP * torch.randn_like(total)) / BATCH
        parts = update.split([parameter.numel() for parameter in parameters.values()])
        for parameter, part in zip(parameters.values(), parts, strict=True):
            parameter -= LEARNING_RATE * part.view_as(parameter)
        if rank == 0 and (step + 1) % 5 == 0:
            print(f"step {step + 1:2}: loss {losses.mean():.3f} on this process's samples")
    return model


if __name__ == "__main__":
    batchrules.install()
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    with batchrules.strict():
        train()
    if dist.is_initialized():
        dist.barrier()  # Else a gloo thread may free a tensor while Python exits, and abort it.
        dist.destroy_process_group()
