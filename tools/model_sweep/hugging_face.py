"""Models of ``transformers``, with the inputs that its tokenizers and feature extractors give."""

import torch

from tools.model_sweep.case import Case, images

LENGTH, WORDS, WIDTH, IGNORED = 8, 32, 16, -100
BODY = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
SPECIAL = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = {**BODY, **SPECIAL, "intermediate_size": WIDTH, "max_position_embeddings": 32}
GROUPED = {**TEXT, "num_key_value_heads": 1, "head_dim": 8}
PAIR = {
    **SPECIAL,
    "d_model": WIDTH,
    "decoder_start_token_id": 1,
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", WIDTH))
    },
}
T5 = {**SPECIAL, "d_model": WIDTH, "d_kv": 8, "d_ff": WIDTH, "num_layers": 2, "num_heads": 2}
T5["decoder_start_token_id"] = 0
VISION = {**BODY, "intermediate_size": WIDTH, "image_size": 16, "patch_size": 4, "num_labels": 3}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 3}
WAVES = {
    **BODY,
    "intermediate_size": WIDTH,
    "conv_dim": (8, 8),
    "conv_stride": (4, 2),
    "conv_kernel": (8, 4),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "num_labels": 3,
}
EXPERTS = {**GROUPED, "num_experts_per_tok": 2}


def padding_mask(count, length):
    """Rows of any length, padded to the longest."""
    lengths = torch.randint(length // 2, length + 1, (count, 1))
    lengths[0], lengths[-1] = length, length // 2
    return torch.arange(length) < lengths


def sentences(count, left=False):
    mask = padding_mask(count, LENGTH)
    mask = mask.flip(1) if left else mask
    ids = torch.randint(3, WORDS, (count, LENGTH)) * mask
    labels = ids.masked_fill(~mask, IGNORED)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def prompts(count):
    return sentences(count, left=True)


def labelled(inputs):
    return lambda count: {**inputs(count), "labels": torch.randint(2, (count,))}


def waves(count):
    return {"input_values": torch.randn(count, 200)}


def speech(*shape):
    return lambda count: {
        "input_features": torch.randn(count, *shape),
        "labels": sentences(count)["labels"],
    }


def case(name, kind, inputs, options, dtype=torch.float64, **more):
    def build():
        import transformers

        model = getattr(transformers, name)
        return model(model.config_class(**{**options, **more}))

    attention = more.get("attn_implementation")
    title = f"{name}, {attention}" if attention else name
    return Case(title, "transformers", kind, build, inputs, dtype)


def text(name, options=TEXT, inputs=sentences, **more):
    return case(name, "text", inputs, options, **more)


def experts(name, **more):
    """In single precision, since the grouped product has no double."""
    return case(name, "experts", sentences, EXPERTS, torch.float32, **more)


def vision(name, options=VISION, side=16, **more):
    return case(name, "vision", labelled(images(side, "pixel_values")), options, **more)


CASES = [
    text("BertForMaskedLM"),
    text("RobertaForSequenceClassification", inputs=labelled(sentences)),
    text("DistilBertForMaskedLM", {**BODY, **SPECIAL}, hidden_dim=WIDTH),
    text("AlbertForMaskedLM", embedding_size=8),
    text("ElectraForMaskedLM", embedding_size=8),
    text("DebertaV2ForMaskedLM", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    text("MPNetForMaskedLM"),
    text("ModernBertForMaskedLM", cls_token_id=1, sep_token_id=2, local_attention=4),
    text("XLMRobertaForMaskedLM"),
    text("GPT2LMHeadModel", {**BODY, **SPECIAL}, n_positions=32),
    text("GPT2ForSequenceClassification", {**BODY, **SPECIAL}, labelled(sentences), n_positions=32),
    text("GPTNeoXForCausalLM"),
    text("OPTForCausalLM", {**BODY, **SPECIAL}, ffn_dim=WIDTH, max_position_embeddings=32),
    text("BloomForCausalLM", {**BODY, **SPECIAL}),
    text("FalconForCausalLM", {**BODY, **SPECIAL}),
    text("LlamaForCausalLM", GROUPED, prompts),
    text("LlamaForCausalLM", GROUPED, attn_implementation="eager"),
    text("MistralForCausalLM", GROUPED, sliding_window=3),
    text("Qwen3ForCausalLM", GROUPED),
    text("Gemma2ForCausalLM", GROUPED, dtype=torch.float32, sliding_window=3),
    text("Phi3ForCausalLM"),
    text("MambaForCausalLM", SPECIAL, hidden_size=WIDTH, num_hidden_layers=1, state_size=4),
    text("T5ForConditionalGeneration", T5),
    text("BartForConditionalGeneration", PAIR, max_position_embeddings=32),
    text("MarianMTModel", PAIR, max_position_embeddings=32, decoder_vocab_size=WORDS),
    text("M2M100ForConditionalGeneration", PAIR, max_position_embeddings=32),
    experts("MixtralForCausalLM", num_local_experts=4),
    experts("Qwen3MoeForCausalLM", num_experts=4, moe_intermediate_size=WIDTH),
    experts("OlmoeForCausalLM", num_experts=4, num_key_value_heads=2),
    experts("GraniteMoeForCausalLM", num_local_experts=4),
    case("SwitchTransformersForConditionalGeneration", "experts", sentences, T5, torch.float32,
         num_experts=2, num_decoder_layers=2, num_sparse_encoder_layers=1,
         num_sparse_decoder_layers=1),
    vision("ViTForImageClassification"),
    vision("DeiTForImageClassification"),
    vision("BeitForImageClassification", use_relative_position_bias=True),
    vision("Dinov2ForImageClassification", drop_path_rate=0.1),
    vision("SwinForImageClassification", {}, image_size=16, patch_size=2, embed_dim=8,
           depths=[2, 1], num_heads=[1, 2], window_size=4),
    vision("ConvNextForImageClassification", STAGES, num_stages=2, drop_path_rate=0.1),
    vision("ResNetForImageClassification", STAGES, 32, embedding_size=8),
    vision("RegNetForImageClassification", STAGES, 32, embedding_size=8, groups_width=8),
    vision("MobileNetV2ForImageClassification", {}, 64, depth_multiplier=0.1,
           finegrained_output=False),
    vision("PoolFormerForImageClassification", STAGES, num_encoder_blocks=2, drop_path_rate=0.1),
    case("WhisperForConditionalGeneration", "audio", speech(4, 20), PAIR, num_mel_bins=4,
         max_source_positions=10, max_target_positions=16),
    case("Speech2TextForConditionalGeneration", "audio", speech(20, 4), PAIR, conv_channels=8,
         input_feat_per_channel=4, max_source_positions=32, max_target_positions=32),
    case("Wav2Vec2ForSequenceClassification", "audio", labelled(waves), WAVES),
    case("HubertForSequenceClassification", "audio", labelled(waves), WAVES),
    case("WavLMForSequenceClassification", "audio", labelled(waves), WAVES),
    case("ASTForAudioClassification", "audio",
         labelled(lambda count: {"input_values": torch.randn(count, 16, 16)}), BODY,
         intermediate_size=WIDTH, max_length=16, num_mel_bins=16, patch_size=4, time_stride=4,
         frequency_stride=4),
]  # fmt: skip
