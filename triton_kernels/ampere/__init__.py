"""The five-product backward on `mma.sync` and `cp.async`, which every GPU from Ampere on has. docs/gpu.md explains it.

launch.py    the host's side
config.py    the tiles, by head size and shared memory
kernel.py    the main kernel, in Gluon, with item.py, step.py, scores.py and panels.py
sums.py      how `dq` is summed as integers
passes.py    the launches that start and finish those sums
"""
