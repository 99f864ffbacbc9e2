"""Per-sample weight gradients, held as the thin factors that the backward pass has anyway.

From the bottom up: ``terms`` are the factors; ``stacks`` and ``sums`` are one weight's gradients,
and ``algebra`` combines two of those; ``matrix`` lays several side by side, by ``places``;
``form`` and ``view`` read a matrix through a tensor's strides; ``ops`` is what can be done without
going dense, and ``respelling`` what can be put in those terms; ``memory`` makes the rest possible,
and ``tensor`` is the subclass. ``layers`` are the rules that make such tensors, by way of
``windows`` and ``making``, while ``scope`` says so.

``batchrules.factored`` is the function, so reach these as ``from batchrules.factored import ...``.
"""
