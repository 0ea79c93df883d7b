"""Linear attention's kernels in plain Triton, for every dtype, shape and card."""
