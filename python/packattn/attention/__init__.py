"""The op `attend`: softmax attention under a plan, with its backward."""
