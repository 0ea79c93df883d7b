"""Attention across processes: DTensors that are sharded by head, and packs that are split along their tokens."""
