"""The ops `convolve` and `recur`: the causal convolution and linear attention along a plan's paths."""
