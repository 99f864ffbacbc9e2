"""Fine-tune a pretrained DistilBERT with DP-SGD, to tell kind reviews from harsh ones.

The model is unmodified and in train mode, and the tokenizer pads each batch to its longest row.
Under ``batchrules.factored()`` no sample's gradient, of 270 MB, is ever written out.
The first run downloads the model (270 MB). It needs ``transformers`` and ``tqdm``.
"""

import argparse
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value
from tqdm import trange
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import batchrules

Tensors = dict[str, Tensor]

THINGS = ("film", "meal", "concert", "hotel room", "new phone", "train journey", "second season")
VERDICTS = (
    ("awful", "a waste of money", "dull and far too long", "worse than I had feared", "a mess"),
    ("wonderful", "worth every penny", "a real joy", "better than I had hoped", "superb"),
)
OPENINGS = ("", "Honestly, ", "To my surprise, ", "After all that I had read about it online, ")
ENDINGS = (".", "!", ", and my friends agree.", ", as I told everyone at work the next morning.")
# The most gradient norm that one sample may contribute.
CLIP = 1.0
# How many samples' activations are held at once. The chunks' gradients join as factors.
CHUNK = 32


def make_batch(tokenizer: Any, size: int, chance: random.Random) -> Tensors:
    labels = [chance.randrange(2) for _ in range(size)]
    texts = [
        f"{chance.choice(OPENINGS)}the {chance.choice(THINGS)} was "
        f"{chance.choice(VERDICTS[label])}{chance.choice(ENDINGS)}"
        for label in labels
    ]
    tokens = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    return {**tokens, "labels": torch.tensor(labels)}


def per_sample_gradients(model: nn.Module) -> Callable[[Tensors, Tensors], tuple[Tensors, Tensor]]:
    def loss(weights: Tensors, sample: Tensors) -> Tensor:
        batch_of_one = {name: tensor[None] for name, tensor in sample.items()}
        return functional_call(model, weights, (), batch_of_one).loss

    mapped = batchrules.vmap(
        grad_and_value(loss), in_dims=(None, 0), randomness="different", chunk_size=CHUNK
    )
    return batchrules.factored()(mapped)


def update(weights: Tensors, grads: Tensors, options: argparse.Namespace) -> None:
    norms = torch.stack([g.flatten(1).norm(dim=1) for g in grads.values()]).norm(dim=0)
    scales = CLIP / norms.clamp(min=CLIP)
    for name, weight in weights.items():
        total = torch.einsum("b,b...->...", scales, grads[name])
        total.add_(torch.randn_like(total), alpha=options.noise * CLIP)
        weight.sub_(total, alpha=options.rate / options.batch_size)


@torch.no_grad()
def evaluate(model: nn.Module, batch: Tensors) -> tuple[float, float]:
    output = model.eval()(**batch)
    model.train()
    return output.loss.item(), (output.logits.argmax(1) == batch["labels"]).float().mean().item()


def train(model: nn.Module, tokenizer: Any, options: argparse.Namespace) -> tuple[float, float]:
    """The loss on held-out sentences, before and after."""
    chance = random.Random(0)
    held_out = make_batch(tokenizer, 64, chance)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    gradients = per_sample_gradients(model)
    before, _ = evaluate(model, held_out)
    for _ in (progress := trange(options.steps, unit="step")):
        batch = make_batch(tokenizer, options.batch_size, chance)
        grads, losses = gradients(weights, batch)
        update(weights, grads, options)
        del grads
        progress.set_postfix(loss=f"{losses.mean():.3f}")
    after, accuracy = evaluate(model, held_out)
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after. Accuracy: {accuracy:.0%}.")
    return before, after


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--noise", type=float, default=0.5, help="the noise multiplier")
    parser.add_argument("--rate", type=float, default=0.2, help="the learning rate")
    return parser


def main() -> None:
    options = parser().parse_args()
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2)
    train(model.train(), AutoTokenizer.from_pretrained(options.model), options)


if __name__ == "__main__":
    main()
