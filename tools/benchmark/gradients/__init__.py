"""Whole jobs on per-sample gradients: the models, what is done with them, and Opacus's way."""
