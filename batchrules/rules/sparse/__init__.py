"""Sparse matrices: one sparse product for the whole batch, and never a dense copy."""
