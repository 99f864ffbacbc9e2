"""Where a rule that is only faster than PyTorch's starts to be so."""

# On fewer elements, in all slices together, a rule's Python costs more than its method saves.
# ``python -m tools.benchmark --sizes`` is the sweep behind this.
WORTH_PYTHON = 1 << 17
