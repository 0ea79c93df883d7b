"""The Triton kernels: the GPU planner, the backward, and a portable forward."""
