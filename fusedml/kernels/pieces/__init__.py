"""`@triton.jit` functions that several kernels call."""
