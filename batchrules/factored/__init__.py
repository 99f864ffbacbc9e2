"""Per-sample weight gradients, held as the thin factors that the backward pass has anyway.

From the bottom up: ``terms`` are the factors; ``stacks`` and ``sums`` are one weight's gradients,
and ``algebra`` combines two of those; ``matrix`` lays several side by side, by ``places``;
``form`` reads a matrix through a tensor's strides; ``tensor`` is the subclass, and ``ops`` is what
it can do without going dense. ``sources`` makes such tensors, while ``scope`` says so.

``batchrules.factored`` is the function, so reach these as ``from batchrules.factored import ...``.
"""
