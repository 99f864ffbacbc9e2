"""The suite and the benchmark on a GPU machine that has a checkout and no network."""
