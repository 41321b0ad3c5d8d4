"""Between a padded [batch, length] batch and its tokens packed end to end."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Picks(NamedTuple):
    """The only tokens whose outputs a layer has to compute."""

    slots: Tensor  # ascending
    cu_queries: Tensor  # where each sequence's begin


class Sequences(NamedTuple):
    """Where the sequences lie in packed tokens, in the terms of `functional.varlen_qkv_attention`."""

    cu_seqlens: Tensor
    max_seqlen: int
    key_counts: Tensor | None = None
    picks: Picks | None = None

    def picking(self, slots: Tensor) -> "Sequences":
        return self._replace(picks=Picks(slots, torch.searchsorted(slots, self.cu_seqlens, out_int32=True)))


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
    def from_mask(cls, real: Tensor, wanted: Tensor | None, device: torch.device) -> "Packing":
        """Keeps the `real` tokens, and any padding whose output is `wanted`.

        Wanted padding follows its sequence's real tokens, so that it attends without being attended to. The work is
        done on the host, which has to wait for the mask anyway, and where it takes less than its launches would.
        """
        real = real.cpu()
        batch, length = real.shape
        if real.all():
            return cls.whole(batch, length, device)
        kept = real if wanted is None else real | wanted.cpu()
        counts, places, key_counts = kept.sum(1), kept.flatten().nonzero()[:, 0], None
        if not torch.equal(kept, real):
            places = places[(2 * (places // length) + ~real.flatten()[places]).argsort(stable=True)]
            key_counts = real.sum(1, dtype=torch.int32).to(device)
        cu_seqlens = F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0)).to(device)
        return cls(batch, length, Sequences(cu_seqlens, int(counts.max()), key_counts), places.to(device))

    def firsts(self) -> Tensor:
        """Where each sequence's first position lies among the packed tokens. All have to have been kept."""
        if self.places is None:
            return self.sequences.cu_seqlens[:-1].long()
        return (self.places % self.length == 0).nonzero()[:, 0]

    def narrowed(self, slots: Tensor) -> "Packing":
        """The packing of a last layer's output, if it computes only these tokens."""
        places = slots if self.places is None else self.places[slots]
        return self._replace(sequences=self.sequences.picking(slots), places=places)

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.places is None else flat.index_select(0, self.places)

    def unpack(self, packed: Tensor) -> Tensor:
        """Positions that were left out get zeros."""
        if self.places is not None:
            flat = packed.new_zeros((self.batch * self.length, *packed.shape[1:]))
            packed = flat.index_copy_(0, self.places, packed)
        return packed.unflatten(0, (self.batch, self.length))
