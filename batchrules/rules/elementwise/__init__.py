"""Ops that work element by element, in place or not."""
