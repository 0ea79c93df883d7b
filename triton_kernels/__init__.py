"""The Triton kernels. docs/gpu.md explains them, and docs/glossary.md defines their words and notation.

plan/       the GPU planner, and how kernels read a plan
portable/   the forward and backward for every GPU, dtype and option
hopper/     the tuned backward for Hopper, in Gluon
ampere/     the tuned backward for the other GPUs from Ampere on, in Gluon
pieces/     how both of those share a long key tile among blocks
compat/     every private name of Triton

The modules beside this one are common to those kernels. In a kernel, `V` is its `Variant`.
"""
