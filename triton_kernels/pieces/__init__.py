"""Cuts the long walks of both tuned backwards into *pieces*, which different blocks take. docs/gpu.md explains it.

rule.py      which head shapes split, and their scratch
listing.py   how many pieces each key tile has, found once in the delta pass
tickets.py   which piece a ticket stands for
joining.py   how the pieces' `dk` and `dv` are summed

In every function, `S` is the kernel's `Split`.
"""
