"""LSTM, GRU and plain RNN networks, their cells, and packed sequences.

PyTorch's definitions update the state in place, which fails if it is shared, or call oneDNN and
cuDNN kernels, which have no rules. Under a transform these rewrites take their place.
"""
