"""What both ways through the loss share about a tile of logits."""

import triton
import triton.language as tl

from fusedml.kernels.pieces.softmax import LOG2_E
from fusedml.kernels.settings import Settings


@triton.jit
def load_row_terms(target_ptr, log2_sum_ptr, grad_loss_ptr, grad_loss_stride, row, rows, ignore_index):
    target = tl.load(target_ptr + row, mask=row < rows, other=0)
    counted = (row < rows) & (target != ignore_index)
    # Masked, not multiplied by zero: the mean over no rows sends back an infinite gradient.
    grad_loss = tl.load(grad_loss_ptr + row * grad_loss_stride, mask=counted, other=0.0)
    return target.to(tl.int32), tl.load(log2_sum_ptr + row, mask=counted, other=float("inf")), grad_loss


@triton.jit
def logit_gradient(logits, is_target, log2_sum, grad_loss, smoothing, classes):
    wanted = tl.where(is_target, 1.0 - smoothing, 0.0) + smoothing / classes
    # Scaled before it is rounded, or a float16 gradient would underflow whatever the loss scale.
    return (tl.exp2(logits * LOG2_E - log2_sum) - wanted) * grad_loss


def logits_tile_settings(itemsize: int) -> Settings:
    if itemsize == 2:
        return {"BLOCK_ROWS": 128, "BLOCK_CLASSES": 128, "BLOCK_WIDTH": 64, "num_warps": 8, "num_stages": 3}
    return {"BLOCK_ROWS": 64, "BLOCK_CLASSES": 64, "BLOCK_WIDTH": 32, "num_warps": 4, "num_stages": 3}
