"""Forward mode and higher derivatives for fused ops that lack them or get them wrong.

Each op has a formula in ordinary ops. It stands in for the op where the active transforms need
more than one reverse pass. Where the op ran fused and a transform later differentiates its
backward, the formula's gradient stands in for the backward kernel.
"""
