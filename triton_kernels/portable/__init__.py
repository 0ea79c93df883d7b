"""The forward and backward for every option, dtype and head size, on any GPU that Triton supports."""
