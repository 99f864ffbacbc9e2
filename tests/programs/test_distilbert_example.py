"""The example's training loop, on a tiny model and a tokenizer that is made here."""

import copy
import random
import re

import torch
from transformers import DistilBertConfig, DistilBertForSequenceClassification, DistilBertTokenizer

from examples import dp_sgd_distilbert as example


def tiny_tokenizer():
    phrases = [*example.THINGS, *example.OPENINGS, *example.ENDINGS, *sum(example.VERDICTS, ())]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "was"]
    words += sorted(set(re.findall(r"\w+|\S", " ".join(phrases).lower())) - set(words))
    return DistilBertTokenizer(vocab={word: number for number, word in enumerate(words)})


def test_a_step_without_noise_is_the_mean_of_the_clipped_gradients():
    tokenizer, size, rate = tiny_tokenizer(), 12, 0.5
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "initializer_range": 0.2}
    drops = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    config = DistilBertConfig(vocab_size=len(tokenizer), **sizes, **drops)
    model = DistilBertForSequenceClassification(config)
    start, expected = copy.deepcopy(model), copy.deepcopy(model)

    arguments = f"--steps 1 --noise 0 --rate {rate} --batch-size {size}"
    example.train(model, tokenizer, example.parser().parse_args(arguments.split()))

    chance = random.Random(0)
    _, batch = (example.make_batch(tokenizer, count, chance) for count in (64, size))
    assert len(batch["attention_mask"].all(1).unique()) == 2
    for row in range(size):
        start.zero_grad()
        start(**{name: x[row, None] for name, x in batch.items()}).loss.backward()
        torch.nn.utils.clip_grad_norm_(start.parameters(), example.CLIP)
        for weight, source in zip(expected.parameters(), start.parameters(), strict=True):
            weight.data.sub_(source.grad, alpha=rate / size)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
