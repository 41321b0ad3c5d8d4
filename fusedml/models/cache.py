"""The key-value cache with which a decoder attends to what it has already read."""

import torch
from torch import Tensor

from fusedml.modules import attending


class Cache:
    """Each layer's keys and values so far. Its room doubles when it runs out, so a step copies only its own."""

    def __init__(self) -> None:
        self.length = 0  # which the model advances once all its layers have attended
        self._layers: dict[int, Tensor] = {}

    def attend(self, layer: int, qkv: Tensor, head_size: int, mask: Tensor | None, dropout_p: float) -> Tensor:
        """From new tokens, [batch, tokens, 3 * width], to all so far. Several that follow others need a causal mask."""
        q, new = qkv.tensor_split([qkv.shape[-1] // 3], dim=-1)
        k, v = self._extended(layer, new).chunk(2, dim=-1)
        return attending.attend(q, k, v, head_size, mask, dropout_p, not self.length)

    def _extended(self, layer: int, new: Tensor) -> Tensor:
        held, end = self._layers.get(layer, new[:, :0]), self.length + new.shape[1]
        if held.shape[1] < self.length or held.shape[::2] != new.shape[::2]:
            raise ValueError(f"the cache is from another model, or from a batch of other than {len(new)} texts")
        # Autograd may have saved what is there, and only inference mode may write to what it has made.
        writable = not new.requires_grad and not held.requires_grad and held.is_inference() == new.is_inference()
        if writable and end <= held.shape[1]:
            held[:, self.length : end] = new
        else:
            spare = new.new_empty(len(new), 0 if new.requires_grad else end, new.shape[2])
            held = self._layers[layer] = torch.cat([held[:, : self.length], new, spare], dim=1)
        return held[:, :end]
