"""Norms, cumulative products, counts and quantiles."""
