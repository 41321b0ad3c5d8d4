"""The encoder-decoder Transformer of Vaswani et al. (2017)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fusedml import modules
from fusedml.models.translator import Translator


def sinusoids(length: int, width: int, device: torch.device) -> Tensor:
    rates = 10000 ** (-torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(length, device=device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :width]


class Seq2SeqTransformer(Translator):
    """Embeddings and an output layer round `transformer`, which has the keys of a `torch.nn.Transformer`."""

    def __init__(
        self,
        source_vocab: int,
        target_vocab: int,
        d_model: int = 512,
        nhead: int = 8,
        num_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        label_smoothing: float = 0.1,
        pad_id: int = 0,
    ) -> None:
        super().__init__(pad_id, label_smoothing)
        self.source_embedding, self.target_embedding = (nn.Embedding(n, d_model) for n in (source_vocab, target_vocab))
        for embedding in (self.source_embedding, self.target_embedding):
            nn.init.normal_(embedding.weight, std=d_model**-0.5)
        self.dropout, sizes = nn.Dropout(dropout), (d_model, nhead, dim_feedforward, dropout)
        layer, norm = modules.TransformerEncoderLayer(*sizes, batch_first=True), modules.LayerNorm(d_model)
        encoder = nn.TransformerEncoder(layer, num_layers, norm, enable_nested_tensor=False)
        layers = modules.TransformerDecoderLayer(*sizes, batch_first=True), num_layers, modules.LayerNorm(d_model)
        decoder = nn.TransformerDecoder(*layers)
        self.transformer = nn.Transformer(
            d_model, nhead, custom_encoder=encoder, custom_decoder=decoder, batch_first=True
        )
        self.output = nn.Linear(d_model, target_vocab)

    def encode(self, source: Tensor) -> tuple[Tensor, Tensor]:
        padding = source == self.pad_id
        return self.transformer.encoder(self._embed(self.source_embedding, source), None, padding), padding

    def decode(self, target: Tensor, encoded: Any, state: Any = None) -> tuple[Tensor, None]:
        (memory, padding), length = encoded, target.shape[1]
        future = target.new_ones((length, length), dtype=torch.bool).triu(1)
        x = self._embed(self.target_embedding, target)
        return self.transformer.decoder(x, memory, future, memory_key_padding_mask=padding, tgt_is_causal=True), None

    def _embed(self, embedding: nn.Embedding, ids: Tensor) -> Tensor:
        words, width = embedding(ids), embedding.embedding_dim
        return self.dropout(
            sinusoids(ids.shape[1], width, ids.device).to(words.dtype).add(words, alpha=math.sqrt(width))
        )
