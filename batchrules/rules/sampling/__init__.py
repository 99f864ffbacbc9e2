"""Reading an image between its pixels: ``grid_sample``, ``affine_grid``, ``interpolate``."""
