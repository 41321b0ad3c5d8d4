"""A linear-chain conditional random field."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedml import functional


class CRF(nn.Module):
    """Takes emissions of [length, batch, tags], or [batch, length, tags] if `batch_first`.

    `transitions[i, j]` scores tag j after tag i, and -inf rules a step out. Masked positions are left out.
    """

    def __init__(self, num_tags: int, batch_first: bool = False, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        if num_tags < 1:
            raise ValueError(f"num_tags must be at least 1, not {num_tags}")
        self.num_tags, self.batch_first = num_tags, batch_first
        self.start_transitions = nn.Parameter(torch.empty(num_tags, device=device, dtype=dtype))
        self.end_transitions = nn.Parameter(torch.empty(num_tags, device=device, dtype=dtype))
        self.transitions = nn.Parameter(torch.empty(num_tags, num_tags, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for scores in self.parameters():
            nn.init.uniform_(scores, -0.1, 0.1)

    def forward(self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: str = "sum") -> Tensor:
        """The log-likelihood, whose negative is the loss. "mean" is over sequences, and "token_mean" over positions."""
        if reduction not in ("none", "sum", "mean", "token_mean"):
            raise ValueError(f"reduction must be 'none', 'sum', 'mean' or 'token_mean', not {reduction!r}")
        each = functional.crf_log_likelihood(*self._scores(emissions), self._by_sequence(tags), self._mask(mask))
        if reduction == "token_mean":
            return each.sum() / (max(tags.numel(), 1) if mask is None else mask.count_nonzero().clamp(min=1))
        return each if reduction == "none" else each.sum() if reduction == "sum" else each.mean()

    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """Each sequence's likeliest tags. `functional.crf_decode` leaves them on the device."""
        best = functional.crf_decode(*self._scores(emissions), self._mask(mask))
        return [[tag for tag in tags if tag >= 0] for tags in best.tolist()]

    def extra_repr(self) -> str:
        return f"{self.num_tags}, batch_first={self.batch_first}"

    def _scores(self, emissions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if emissions.ndim != 3 or emissions.shape[2] != self.num_tags:
            raise ValueError(
                f"emissions must have three dimensions and end in {self.num_tags}, not {list(emissions.shape)}"
            )
        return self._by_sequence(emissions), self.transitions, self.start_transitions, self.end_transitions

    def _mask(self, mask: Tensor | None) -> Tensor | None:
        return None if mask is None else self._by_sequence(mask).bool()

    def _by_sequence(self, tensor: Tensor) -> Tensor:
        return tensor if self.batch_first or tensor.ndim < 2 else tensor.transpose(0, 1)
