"""The five-product backward on Hopper, in Gluon. Start at kernel.py.

docs/gpu.md has its words, its warps, the timeline of a step, and who arrives and waits at each barrier.
In every function, `C` is the kernel's `Config`, and `HALF` is the number of a consumer, 0 or 1.
"""
