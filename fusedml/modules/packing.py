"""Between a padded [batch, length] batch and its tokens packed end to end."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Sequences(NamedTuple):
    """Where the sequences lie in packed tokens, in the terms of `functional.varlen_qkv_attention`."""

    cu_seqlens: Tensor
    max_seqlen: int
    key_counts: Tensor | None = None


class Packing(NamedTuple):
    batch: int
    length: int
    sequences: Sequences
    places: Tensor | None  # of each packed token in the flattened batch; None if nothing is padded

    @classmethod
    def whole(cls, batch: int, length: int, device: torch.device) -> "Packing":
        cu_seqlens = torch.arange(batch + 1, dtype=torch.int32, device=device) * length
        return cls(batch, length, Sequences(cu_seqlens, length), None)

    @classmethod
    def from_mask(cls, real: Tensor, wanted: Tensor | None = None) -> "Packing":
        """Keeps the `real` tokens, and any padding whose output is `wanted`. This reads the mask on the host.

        Wanted padding follows its sequence's real tokens, so that it attends without being attended to.
        """
        batch, length = real.shape
        kept = real if wanted is None else real | wanted
        counts = kept.sum(1)
        order = (real.to(torch.int8) + kept).argsort(dim=1, descending=True, stable=True)
        places = order + torch.arange(batch, device=real.device)[:, None] * length
        places = places[torch.arange(length, device=real.device) < counts[:, None]]
        cu_seqlens = F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        key_counts = None if wanted is None else real.sum(1, dtype=torch.int32)
        return cls(batch, length, Sequences(cu_seqlens, length, key_counts), places)

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.places is None else flat.index_select(0, self.places)

    def unpack(self, packed: Tensor) -> Tensor:
        """Positions that were left out get zeros."""
        if self.places is not None:
            flat = packed.new_zeros((self.batch * self.length, *packed.shape[1:]))
            packed = flat.index_copy_(0, self.places, packed)
        return packed.unflatten(0, (self.batch, self.length))
