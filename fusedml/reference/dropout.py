"""Dropout from 16 random bits an element, as in the kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedml.reference.tracing import is_traced


def dropout(x: Tensor, p: float) -> Tensor:
    if p == 0:
        return x
    if not x.is_cpu or p > 0.999 or x.dtype != torch.float32 or is_traced():
        return F.dropout(x, p)
    # torch's CPU generator is serial, and F.dropout spends a whole draw on each element: this takes a quarter.
    words = torch.empty(-(-x.numel() // 4), dtype=torch.int64, device=x.device).random_(-(2**63), None)
    bits = words.view(torch.int16)[: x.numel()].view(x.shape)
    # The comparison stays in int16, where it is vectorised.
    return x * bits.ge_(round(p * 65536) - 32768).to(x.dtype).mul_(1 / (1 - p))
