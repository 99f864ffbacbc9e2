"""The library's families of rules: the names that ``install(exclude=...)`` takes.

Where two families serve one op, the one listed first is tried first. A user's rules come before
them all. A name that has been released stays, and keeps its ops.
"""

FAMILIES = (
    # It answers only inside ``batchrules.factored()``, and must be asked before any dense rule.
    "factored",
    # Then those that correct a call and make it again, for the others to serve.
    "mixed_precision",
    "saved_statistics",
    "sparse",  # The others take their operands for dense.
    # Then those that serve their ops in their own way. A new family usually belongs here.
    "affine_grid",
    "bilinear",
    "branches",
    "collectives",
    "conv_tbc",
    "copies",
    "covariance",
    "ctc",
    "distance",
    "dynamic_shapes",
    "embedding",
    "embedding_bag",
    "fake_quantize",
    "foreach",
    "grid_sample",
    "group_norm",
    "grouped_mm",
    "histogramdd",
    "in_place",
    "indexing",
    "layer_norm",
    "linalg",
    "linear_cross_entropy",
    "losses",
    "matmul",
    "memory_format",
    "narrow",
    "older_vmap",  # It has no rules: it leads autograd's older vmap to those of the others.
    "one_hot",
    "pointwise",
    "pooling",
    "pseudoinverse",
    "random_like",
    "rearrange",
    "recurrent",
    "reductions",
    "rrelu",
    "scaled_mm",
    "scan",
    "special",
    "spectral",
    "statistics",
    "tangents",
    "torchvision",
    "unfold",
    "upsampling",
    "weight_norm",
    # Then the general remedies, for the calls that an op's own family has declined.
    "derivatives",
    "empty_batches",
    "autocast",
    # Last, those that mend a few calls of an op and count on the remedies for the rest.
    "addmm",
    "attention",
    "batch_norm",
    "convolution",
)
