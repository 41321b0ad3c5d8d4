"""An LSTM encoder-decoder with the attention of Luong et al. (2015), in its "general" form.

It has no input feeding, so in training the decoder is one launch over the whole target, and attention is one more.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fusedml import functional, modules
from fusedml.models.translator import Translator


class LSTMSeq2Seq(Translator):
    """The encoder is bidirectional, with half of `hidden_size` each way. Its last states start the decoder."""

    def __init__(
        self,
        source_vocab: int,
        target_vocab: int,
        hidden_size: int = 256,
        num_layers: int = 1,
        dropout: float = 0.1,
        label_smoothing: float = 0.0,
        pad_id: int = 0,
    ) -> None:
        super().__init__(pad_id, label_smoothing)
        if hidden_size % 2:
            raise ValueError(f"hidden_size must be even, not {hidden_size}")
        self.source_embedding, self.target_embedding = (
            nn.Embedding(n, hidden_size) for n in (source_vocab, target_vocab)
        )
        self.dropout, options = nn.Dropout(dropout), {"batch_first": True, "dropout": dropout * (num_layers > 1)}
        self.encoder = modules.LSTM(hidden_size, hidden_size // 2, num_layers, bidirectional=True, **options)
        self.decoder = modules.LSTM(hidden_size, hidden_size, num_layers, **options)
        self.keys, self.combine = (
            nn.Linear(hidden_size, hidden_size, bias=False),
            nn.Linear(2 * hidden_size, hidden_size),
        )
        self.output = nn.Linear(hidden_size, target_vocab)

    def encode(self, source: Tensor) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, ...]]:
        """The keys, the values, which tokens are real, and the decoder's first states."""
        real = source != self.pad_id
        packed = pack_padded_sequence(source, real.sum(1).clamp(min=1).cpu(), batch_first=True, enforce_sorted=False)
        packed, lasts = self.encoder(packed._replace(data=self.dropout(self.source_embedding(packed.data))))
        values = pad_packed_sequence(packed, batch_first=True, total_length=source.shape[1])[0]
        return self.keys(values), values, real, tuple(torch.cat([each[0::2], each[1::2]], dim=2) for each in lasts)

    def decode(self, target: Tensor, encoded: Any) -> Tensor:
        return self._with_context(self._run_decoder(target, encoded[-1])[0], encoded)

    def decode_last(self, target: Tensor, encoded: Any, state: Any) -> tuple[Tensor, Any]:
        hidden, state = self._run_decoder(target[:, -1:], state or encoded[-1])
        return self._with_context(hidden, encoded)[:, 0], state

    def attention_map(self, source: Tensor, target: Tensor) -> Tensor:
        """[batch, target length, source length]. The kernel never holds the weights, so it averages one-hot values."""
        keys, _, real, first_states = self.encode(source)
        one_hot = torch.eye(source.shape[1], dtype=keys.dtype, device=keys.device).expand(len(source), -1, -1)
        return _attend(self._run_decoder(target, first_states)[0], keys, one_hot, real)

    def _with_context(self, hidden: Tensor, encoded: Any) -> Tensor:
        context = _attend(hidden, *encoded[:3])
        return self.dropout(self.combine(torch.cat([context, hidden], dim=2)).tanh())

    def _run_decoder(self, tokens: Tensor, states: tuple[Tensor, ...]) -> tuple[Tensor, Any]:
        return self.decoder(self.dropout(self.target_embedding(tokens)), states)


def _attend(hidden: Tensor, keys: Tensor, values: Tensor, real: Tensor) -> Tensor:
    q, k, v = (each[:, None] for each in (hidden, keys, values))
    return functional.scaled_dot_product_attention(q, k, v, attn_mask=real[:, None, None], scale=1.0)[:, 0]
