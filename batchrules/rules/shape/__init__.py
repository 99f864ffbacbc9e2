"""Ops that copy, cut, join or lay out elements."""
