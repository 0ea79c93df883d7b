"""The Triton kernels. docs/design.md defines the words and the notation that they use.

plan/       the GPU planner, and how kernels read a plan
portable/   the forward and backward for every GPU, dtype and option
hopper/     the tuned backward, in Gluon
compat/     every private name of Triton

The modules beside this one are common to the portable kernels and Hopper's.
"""
