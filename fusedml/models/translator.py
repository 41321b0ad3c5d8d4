"""What the two encoder-decoders share: how they are trained, and how they write."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedml.models.decoding import decode
from fusedml.modules import blocks


class Translator(nn.Module):
    """Sources and targets are [batch, length], padded on the right with `pad_id`. Targets open with a start token."""

    output: nn.Linear

    def __init__(self, pad_id: int, label_smoothing: float) -> None:
        super().__init__()
        self.pad_id, self.label_smoothing = pad_id, label_smoothing

    def encode(self, source: Tensor) -> Any:
        raise NotImplementedError

    def decode(self, target: Tensor, encoded: Any) -> Tensor:
        """Hidden states for the target's tokens."""
        raise NotImplementedError

    def decode_last(self, target: Tensor, encoded: Any, state: Any) -> tuple[Tensor, Any]:
        """The last token's hidden state alone, and the `state` for the next call. The first token's is None."""
        raise NotImplementedError

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """The logits of the token after each of the target's."""
        return self.output(self.decode(target, self.encode(source)))

    def loss(self, source: Tensor, target: Tensor) -> Tensor:
        """The mean over every token but the first and the padding."""
        hidden, labels = self.decode(target[:, :-1], self.encode(source)).flatten(0, 1), target[:, 1:].flatten()
        options: dict[str, Any] = {"ignore_index": self.pad_id, "label_smoothing": self.label_smoothing}
        return blocks.output_loss(self.output, hidden, labels, **options)

    @torch.no_grad()
    def generate(self, source: Tensor, start_id: int, end_id: int, max_new_tokens: int, **sampling: Any) -> Tensor:
        """Targets, from the start token on. `sampling` is a `temperature` and a `top_k`; by default it is greedy."""
        encoded = self.encode(source)

        def step(tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
            hidden, state = self.decode_last(tokens, encoded, state)
            return self.output(hidden), state

        return decode(
            step, source.new_full((len(source), 1), start_id), max_new_tokens, end_id, self.pad_id, **sampling
        )
