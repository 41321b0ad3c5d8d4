"""The recurrence of one layer, a step at a time. The modules use it only for what torch's own layers cannot do."""

import torch
import torch.nn.functional as F
from torch import Tensor


def recurrence(
    cell: str,
    projected: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    first_h: Tensor | None,
    first_c: Tensor | None,
    mask: Tensor | None,
    batch_sizes: Tensor | None,
    steps: int,
    batch: int,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`projected` is [rows, directions, gates * units]. `bias` is that of a GRU's last recurrent term alone."""
    directions, _, units = weight.shape
    if batch_first:
        projected = projected.unflatten(0, (batch, steps)).transpose(0, 1).flatten(0, 1)
    sizes = [batch] * steps if batch_sizes is None else batch_sizes.tolist()
    zeros = projected.new_zeros((directions, batch, units), dtype=torch.promote_types(projected.dtype, torch.float32))
    firsts = [zeros if state is None else state.to(zeros.dtype) for state in (first_h, first_c)]

    ys, lasts = [], []
    for direction, inputs in enumerate(projected.unbind(1)):
        (h, c), outputs, order = (state[direction] for state in firsts), [], 1 - 2 * direction
        for given in inputs.split(sizes)[::order]:
            size = given.shape[0]
            fed = h[:size] if mask is None else h[:size] * mask[direction, :size]
            recurrent = F.linear(fed.to(weight.dtype), weight[direction]).to(zeros.dtype)
            new_h, new_c = _step(cell, given, recurrent, 0 if bias is None else bias[direction], h[:size], c[:size])
            h, c = torch.cat([new_h, h[size:]]), torch.cat([new_c, c[size:]])
            outputs.append(new_h)
        ys.append(torch.cat(outputs[::order]))
        lasts.append(torch.stack([h, c]))

    y, (last_h, last_c) = torch.stack(ys, dim=1).to(projected.dtype), torch.stack(lasts, dim=1).to(projected.dtype)
    if batch_first:
        y = y.unflatten(0, (steps, batch)).transpose(0, 1).flatten(0, 1)
    return y, last_h, last_c if cell == "lstm" else None


def _step(
    cell: str, given: Tensor, recurrent: Tensor, bias: Tensor | int, h: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    if cell == "gru":
        units = h.shape[1]
        reset, keep = (given[:, :-units] + recurrent[:, :-units]).sigmoid().chunk(2, 1)
        candidate = (given[:, -units:] + reset * (recurrent[:, -units:] + bias)).tanh()
        return candidate + keep * (h - candidate), c
    if cell != "lstm":
        return (torch.tanh if cell == "tanh" else torch.relu)(given + recurrent), c
    admit, keep, candidate, show = (given + recurrent).chunk(4, 1)
    c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * c.tanh(), c
