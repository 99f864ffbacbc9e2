"""Scaled dot-product attention, and the inference paths of PyTorch's transformer modules."""
