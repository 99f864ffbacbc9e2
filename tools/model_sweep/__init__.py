"""Per-sample gradients of small, unmodified models from other libraries, against plain autograd."""
