"""The convolution and linear attention, for every GPU from sm_80. docs/linear.md explains them."""
