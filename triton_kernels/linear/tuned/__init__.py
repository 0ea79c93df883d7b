"""Linear attention's kernels in Gluon, for bfloat16 and the usual heads on an A100 or Hopper."""
