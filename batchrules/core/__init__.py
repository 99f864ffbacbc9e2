"""``Batched``, the registry, and the kernels that call the rules. No op is named here."""
