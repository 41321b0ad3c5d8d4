"""A text classifier and a tagger on a bidirectional LSTM."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fusedml import modules


def pack_ids(ids: Tensor, lengths: Tensor, most_dims: int) -> PackedSequence:
    if not isinstance(lengths, Tensor):
        raise TypeError(f"lengths must be a tensor, not {type(lengths).__name__}")
    if not 2 <= ids.ndim <= most_dims or lengths.shape != ids.shape[:1] or lengths.max() > ids.shape[1]:
        raise ValueError(f"ids {list(ids.shape)} must be [batch, length], with a length for each that fits in it")
    return pack_padded_sequence(ids, lengths.cpu(), batch_first=True, enforce_sorted=False)


class _OnBiLSTM(nn.Module):
    """`ids` is [batch, length], padded on the right, or [batch, length, features] to add up several embeddings for each
    token. `lengths` is best kept on the CPU.
    """

    def __init__(
        self,
        vocab_size: int,
        outputs: int,
        embedding_size: int = 128,
        hidden_size: int = 128,
        num_layers: int = 1,
        dropout: float = 0.3,
        recurrent_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(vocab_size, embedding_size), nn.Dropout(dropout)
        nn.init.normal_(self.embedding.weight, std=0.1)  # at torch's 1, a rare word stays mostly noise
        options: dict[str, Any] = {
            "dropout": dropout if num_layers > 1 else 0.0,
            "recurrent_dropout": recurrent_dropout,
        }
        self.lstm = modules.LSTM(embedding_size, hidden_size, num_layers, bidirectional=True, **options)
        self.output = nn.Linear(2 * hidden_size, outputs)

    def _encode(self, ids: Tensor, lengths: Tensor) -> PackedSequence:
        packed = pack_ids(ids, lengths, most_dims=3)
        tokens = self.embedding(packed.data)
        return self.lstm(packed._replace(data=self.dropout(tokens if ids.ndim == 2 else tokens.sum(1))))[0]


class LSTMClassifier(_OnBiLSTM):
    """Scores `outputs` classes from each unit's largest value over the text."""

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        hidden, _ = pad_packed_sequence(self._encode(ids, lengths), padding_value=-torch.inf)
        return self.output(self.dropout(hidden.max(0).values))


class LSTMTagger(_OnBiLSTM):
    """A BiLSTM-CRF over `outputs` tags."""

    def __init__(self, vocab_size: int, outputs: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(vocab_size, outputs, *args, **kwargs)
        self.crf = modules.CRF(outputs, batch_first=True)

    def forward(self, ids: Tensor, lengths: Tensor, tags: Tensor) -> Tensor:
        """The loss: the mean over sequences of the tags' negative log-likelihood."""
        emissions, mask = self._emissions(ids, lengths)
        return -self.crf(emissions, tags, mask, "mean")

    def decode(self, ids: Tensor, lengths: Tensor) -> list[list[int]]:
        return self.crf.decode(*self._emissions(ids, lengths))

    def _emissions(self, ids: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        hidden, length = self._encode(ids, lengths), ids.shape[1]
        scores = hidden._replace(data=self.output(self.dropout(hidden.data)))
        mask = torch.arange(length, device=lengths.device) < lengths[:, None]
        return pad_packed_sequence(scores, batch_first=True, total_length=length)[0], mask.to(ids.device)
