"""The five-product backward on Hopper, in Gluon. docs/design.md explains its warps and the `dq` hand-over."""
