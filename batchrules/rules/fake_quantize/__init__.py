"""Fake quantization, as in quantization-aware training."""
