"""The 2-norm of many tensors taken together: one pass over each dtype's tensors, then a sum of the blocks."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import launcher
from fusedml.kernels.multi_tensor import TRITON_DTYPES, address_table, find_block, operand

_BLOCK = 8192


@triton.jit(do_not_specialize=["tensors"])
def _block_norm_kernel(table_ptr, norms_ptr, tensors,
                       DTYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr):
    column_ptr, offset, left = find_block(table_ptr, tensors, BLOCK)
    element = tl.arange(0, BLOCK)
    grad_ptrs = operand(column_ptr, tensors, 0, DTYPE, ALIGNED) + offset + element
    # A mask that may end anywhere forces one load for each element, so whole blocks go without.
    if left >= BLOCK:
        grad = tl.load(grad_ptrs).to(tl.float32)
    else:
        grad = tl.load(grad_ptrs, mask=element < left, other=0.0).to(tl.float32)
    tl.store(norms_ptr + tl.program_id(0), tl.sqrt_rn(tl.sum(grad * grad)))


def _output(grads: list[Tensor], *_: Any) -> Tensor:
    return grads[0].new_empty((), dtype=torch.float32)


@launcher(_output)
def gradient_norm(grads: list[Tensor]) -> Tensor:
    """`grads` are dense, and of one dtype and device."""
    table, tensors, blocks, aligned = address_table([grads], _BLOCK)
    norms = grads[0].new_empty(blocks, dtype=torch.float32)
    _block_norm_kernel[(blocks,)](
        table, norms, tensors, DTYPE=TRITON_DTYPES[grads[0].dtype], ALIGNED=aligned, BLOCK=_BLOCK, num_warps=8,
    )
    return torch.linalg.vector_norm(norms)
