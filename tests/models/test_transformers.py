"""Per-sample gradients of tiny, randomly initialised Hugging Face models."""

import pytest
import torch
import transformers
from torch.func import functional_call, grad, vmap

import batchrules
from tests.models.helpers import check_gradients, plain_grad, weights

B, LENGTH, WORDS, WIDTH = 3, 6, 20, 8
IGNORED = -100
SMALL = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": WORDS,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MODELS = {
    "bert": ("BertForMaskedLM", {"intermediate_size": WIDTH, "max_position_embeddings": 8}),
    "gpt2": ("GPT2LMHeadModel", {"n_positions": 8}),
    "llama": ("LlamaForCausalLM", {"intermediate_size": WIDTH, "num_key_value_heads": 1}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_kv": 4, "d_ff": WIDTH, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    ),
    "vit": (
        "ViTForImageClassification",
        {"intermediate_size": WIDTH, "image_size": 8, "patch_size": 4, "num_labels": 3},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {
            "num_mel_bins": 4,
            "decoder_layers": 1,
            "decoder_attention_heads": 2,
            "encoder_ffn_dim": WIDTH,
            "decoder_ffn_dim": WIDTH,
            "max_source_positions": 5,
            "max_target_positions": 8,
            "decoder_start_token_id": 1,
        },
    ),
}
DECODERS, ENCODERS = ["gpt2", "llama"], ["bert", "t5"]
PADDED, MIXED = [3, 5, 2], [3, LENGTH, 2]


def build(name, attention="sdpa"):
    class_name, options = MODELS[name]
    kind = getattr(transformers, class_name)
    return kind(kind.config_class(**SMALL, **options, attn_implementation=attention)).eval()


def batch_for(name, lengths=None):
    """Each sample is a batch of one."""
    if name == "vit":
        return {"pixel_values": torch.randn(B, 1, 3, 8, 8), "labels": torch.randint(3, (B, 1))}
    tokens = torch.randint(3, WORDS, (B, 1, LENGTH))
    if name == "whisper":
        return {"input_features": torch.randn(B, 1, 4, 10), "labels": tokens}
    if lengths is None:
        return {"input_ids": tokens, "labels": tokens}
    mask = torch.arange(LENGTH) < torch.tensor(lengths).view(B, 1, 1)
    return {
        "input_ids": tokens * mask,
        "labels": tokens.masked_fill(~mask, IGNORED),
        "attention_mask": mask.long(),
    }


def check(model, batch):
    check_gradients(loss_of(model), weights(model), batch, in_dims=(None, 0))


def loss_of(model):
    return lambda params, sample: functional_call(model, params, (), sample).loss


def per_sample_gradients(model, batch, **options):
    return vmap(grad(loss_of(model)), (None, 0), **options)(weights(model), batch)


def one_by_one(model, batch):
    return batchrules.loop(plain_grad(loss_of(model)), (None, 0))(weights(model), batch)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_without_a_mask(name, attention):
    check(build(name, attention), batch_for(name))


@pytest.mark.parametrize("lengths", [PADDED, [LENGTH] * B], ids=["padded", "full"])
@pytest.mark.parametrize("name", DECODERS + ENCODERS)
def test_every_row_padded_or_none(name, lengths):
    check(build(name), batch_for(name, lengths))


@pytest.mark.parametrize("name", DECODERS + ENCODERS)
def test_padded_and_full_rows_need_the_vmap_that_regroups(name):
    model, batch = build(name), batch_for(name, MIXED)
    with pytest.raises(RuntimeError, match=r"disagree: False in 2, True in 1.*batchrules\.vmap"):
        per_sample_gradients(model, batch)
    found = batchrules.vmap(grad(loss_of(model)), (None, 0))(weights(model), batch)
    torch.testing.assert_close(found, one_by_one(model, batch))


@pytest.mark.parametrize("name", DECODERS)
def test_eager_attention_serves_padded_and_full_rows_of_a_decoder(name):
    check(build(name, "eager"), batch_for(name, MIXED))


@pytest.mark.parametrize("name", MODELS)
def test_training_mode_draws_dropout_per_sample(name):
    model = build(name).train()
    has_dropout = name in ("bert", "gpt2", "t5")
    same = {k: v[:1].expand_as(v) for k, v in batch_for(name, PADDED).items()}
    gradients = per_sample_gradients(model, same, randomness="different").values()
    assert all(torch.allclose(g[0], g[1], atol=1e-6) for g in gradients) != has_dropout
