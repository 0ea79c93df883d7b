"""What all operators share: their registration and autograd, the choice of a kernel, and common checks."""
