"""The benchmark by the simulator's clock, with no GPU. `clock`, `tuning` and `contest` import only on the simulator."""

# The other peers run on torch's own kernels, cuDNN's or CuTe's, none of which has PTX for the simulator.
ATTENTION_PEERS = ("flash-attn", "flash-3", "flex", "flex-tuned")
LINEAR_PEERS = ("fla", "causal-conv1d")
