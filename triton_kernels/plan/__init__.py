"""Writes plans on the GPU, and reads them within kernels."""
