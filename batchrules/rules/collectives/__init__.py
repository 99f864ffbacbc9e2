"""Collectives: one for the whole batch, not one per slice, and differentiable by ``torch.func``."""
