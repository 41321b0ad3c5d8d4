"""The recurrence of one LSTM, GRU or plain layer: one launch for every step and both directions, each way.

Its input has been projected already, and the weight's gradient is one product afterwards, both on cuBLAS.
"""

from typing import Any

import torch
from torch import Tensor

from fusedml.kernels.launch import contiguous, differentiably, refuse_double_backward
from fusedml.kernels.recurrence.backward import recurrence_backward
from fusedml.kernels.recurrence.forward import recurrence_forward


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, weight: Tensor, bias: Tensor | None, first_h: Tensor | None,
        first_c: Tensor | None, mask: Tensor | None, schedule: Tensor | None, cell: str, steps: int, batch: int,
        batch_first: bool, saves: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        y, last_h, last_c, fed, carries, saved = recurrence_forward(
            projected, weight, cell, batch, saves, bias, first_h, first_c, mask, schedule, steps, batch_first,
        )
        ctx.save_for_backward(weight, mask, schedule, fed, carries, saved)
        ctx.cell, ctx.steps, ctx.batch_first = cell, steps, batch_first
        return y, last_h, last_c

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_last_h: Tensor, grad_last_c: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        weight, mask, schedule, fed, carries, saved = ctx.saved_tensors
        _, weight_learns, bias_learns, first_h_learns, first_c_learns = ctx.needs_input_grad[:5]
        grad_projected, grad_recurrent, grad_first_h, grad_carry = recurrence_backward(
            grad_y.contiguous(), grad_last_h.contiguous(), ctx.cell, first_h_learns, grad_last_c.contiguous(), weight,
            mask, carries, saved, schedule, ctx.steps, ctx.batch_first,
        )
        return (
            grad_projected if ctx.cell == "gru" else grad_recurrent,
            torch.bmm(grad_recurrent.permute(1, 2, 0), fed.transpose(0, 1)) if weight_learns else None,
            grad_recurrent[:, :, -weight.shape[2] :].sum(0) if bias_learns else None,
            grad_first_h if first_h_learns else None, grad_carry if first_c_learns else None,
            None, None, None, None, None, None, None,
        )


def _schedule(batch_sizes: Tensor, batch: int, device: torch.device) -> Tensor:
    lengths = torch.searchsorted(-batch_sizes, -torch.arange(batch, device="cpu"))
    schedule = torch.cat([lengths, batch_sizes.cumsum(0) - batch_sizes]).int()
    # From pinned memory the copy does not wait for the device.
    return (schedule.pin_memory() if device.type == "cuda" else schedule).to(device, non_blocking=True)


def recurrence(
    cell: str, projected: Tensor, weight: Tensor, bias: Tensor | None, first_h: Tensor | None, first_c: Tensor | None,
    mask: Tensor | None, batch_sizes: Tensor | None, steps: int, batch: int, batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    tensors = [contiguous(tensor) for tensor in (projected, weight, bias, first_h, first_c, mask)]
    saves = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    schedule = None if batch_sizes is None else _schedule(batch_sizes, batch, projected.device)
    y, last_h, last_c = differentiably(_Recurrence, *tensors, schedule, cell, steps, batch, batch_first, saves)
    return y, last_h, last_c if cell == "lstm" else None
