"""What Triton's interpreter, which runs kernels on CPU tensors, can do in this process."""

import torch
import triton
import triton.language as tl


@triton.jit
def _square_kernel(x_ptr):
    x = tl.load(x_ptr)
    tl.store(x_ptr, x * x)


def _computes_bfloat16() -> bool:
    # As shipped, the interpreter silently multiplies bfloat16's bit patterns as integers.
    x = torch.full((1,), 3.0, dtype=torch.bfloat16, device="cpu")
    _square_kernel[(1,)](x)
    return x.item() == 9.0


ACTIVE = not isinstance(tl.sum, triton.JITFunction) and not isinstance(_square_kernel, triton.JITFunction)
COMPUTES_BFLOAT16 = ACTIVE and _computes_bfloat16()
