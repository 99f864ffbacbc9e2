"""The older vmap's own rules that fail, each with a test for the calls that it fails on."""

FAULTY = {}
