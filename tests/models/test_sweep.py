"""A quick part of ``tools.model_sweep``; all of it under ``make test-all``."""

import os

import pytest

import batchrules
from tools.model_sweep import hugging_face, trial, vision

QUICK = (
    *("BertForMaskedLM", "MistralForCausalLM", "M2M100ForConditionalGeneration"),
    *("MixtralForCausalLM", "ResNetForImageClassification", "Wav2Vec2ForSequenceClassification"),
    *("test_byobnet", "EfficientNet"),
)
CASES = [
    case
    for case in hugging_face.CASES + vision.CASES
    if case.name in QUICK or os.environ.get("BATCHRULES_ALL_SAMPLES")
]
# Each expert's share of the tokens is a shape, so the slices go too many ways.
LOOPING = ["SwitchTransformersForConditionalGeneration"]


@pytest.mark.stock
@pytest.mark.parametrize("is_training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_model_stays_batched_and_equals_plain_autograd(case, is_training):
    pytest.importorskip(case.library)
    expected = trial.reference(case, is_training, 48)
    outcome = trial.judge(case, is_training, 48, batchrules.vmap, expected)
    assert outcome.verdict == ("looped" if case.name in LOOPING else "batched"), outcome
