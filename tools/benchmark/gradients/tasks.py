"""Classifiers with one batch each. They have their namesakes' sizes, and random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Task:
    model: nn.Module
    x: Tensor
    y: Tensor
    # Picks the scores out of the model's output.
    logits: Callable[[Any], Tensor] = lambda out: out

    @property
    def weights(self) -> Weights:
        return {name: weight.detach() for name, weight in self.model.named_parameters()}

    def scores(self, weights: Weights, x: Tensor) -> Tensor:
        return self.logits(functional_call(self.model, weights, x[None]))

    def loss(self, weights: Weights, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.scores(weights, x).flatten(0, -2), y.flatten())

    def per_sample_grads(self) -> Weights:
        return vmap(grad(self.loss), (None, 0, 0))(self.weights, self.x, self.y)

    def plain(self) -> tuple[Tensor, ...]:
        """One ordinary forward and backward pass over the batch."""
        loss = F.cross_entropy(self.logits(self.model(self.x)).flatten(0, -2), self.y.flatten())
        return torch.autograd.grad(loss, list(self.model.parameters()))


def mlp(batch: int = 128) -> Task:
    layers = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    return Task(nn.Sequential(*layers), torch.randn(batch, 784), torch.randint(10, (batch,)))


class Residual(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            _conv(before, after, 3, stride), nn.ReLU(inplace=True), _conv(after, after, 3, 1)
        )
        self.skip = _conv(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.main(x) + self.skip(x)).relu()


def _conv(before: int, after: int, size: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(32, after))


def resnet18(batch: int = 32) -> Task:
    stages = (64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)
    blocks = [b for i, o, s in stages for b in (Residual(i, o, s), Residual(o, o, 1))]
    stem = _conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    model = nn.Sequential(*stem, *blocks, *head)
    return Task(model, torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,)))


def distilbert(batch: int = 8) -> Task:
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    model = DistilBertForSequenceClassification(DistilBertConfig()).eval()
    ids = torch.randint(30000, (batch, 32))
    return Task(model, ids, torch.randint(2, (batch,)), lambda out: out.logits)


def distilgpt2(batch: int = 8) -> Task:
    """The embedding and the output layer are one weight."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6)).eval()
    ids = torch.randint(50257, (batch, 33))
    return Task(model, ids[:, :-1], ids[:, 1:], lambda out: out.logits)


class WordModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(10000, 256)
        self.rnn = nn.LSTM(256, 512, batch_first=True)
        self.head = nn.Linear(512, 10000)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.rnn(self.words(ids))[0])


def lstm(batch: int = 32) -> Task:
    ids = torch.randint(10000, (batch, 21))
    return Task(WordModel(), ids[:, :-1], ids[:, 1:])
