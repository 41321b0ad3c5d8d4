"""The encoder-decoder Transformer of Vaswani et al. (2017)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fusedml import functional, modules
from fusedml.models.cache import Cache
from fusedml.models.translator import Translator
from fusedml.modules import attending, blocks
from fusedml.modules.hooks import is_plain
from fusedml.modules.transformer import decoder_sublayers, keeps_blocks


def sinusoids(positions: Tensor, width: int) -> Tensor:
    rates = 10000 ** (-torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[:, None] * rates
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

    def decode(self, target: Tensor, encoded: Any) -> Tensor:
        (memory, padding), length = encoded, target.shape[1]
        future = target.new_ones((length, length), dtype=torch.bool).triu(1)
        x = self._embed(self.target_embedding, target)
        return self.transformer.decoder(x, memory, future, memory_key_padding_mask=padding, tgt_is_causal=True)

    def decode_last(self, target: Tensor, encoded: Any, state: Any) -> tuple[Tensor, Any]:
        decoder: Any = self.transformer.decoder
        if state is None and _can_be_bypassed(decoder):
            cache = Cache()
            state = cache, [_sublayers_for_one_token(*each, cache, *encoded) for each in enumerate(decoder.layers)]
        if state is None:
            return self.decode(target, encoded)[:, -1], None
        cache, layers = state
        x = self._embed(self.target_embedding, target[:, -1:], cache.length)
        for layer, sublayers in zip(decoder.layers, layers, strict=True):
            x = blocks.run_sublayers(x, sublayers, layer.norm_first)
        cache.length += 1
        return (x if decoder.norm is None else decoder.norm(x))[:, 0], state

    def _embed(self, embedding: nn.Embedding, ids: Tensor, first_position: int = 0) -> Tensor:
        words, width = embedding(ids), embedding.embedding_dim
        positions = torch.arange(first_position, first_position + ids.shape[1], device=ids.device)
        return self.dropout(sinusoids(positions, width).to(words.dtype).add(words, alpha=math.sqrt(width)))


def _can_be_bypassed(decoder: Any) -> bool:
    return is_plain(decoder, nn.TransformerDecoder) and all(
        is_plain(layer, modules.TransformerDecoderLayer)
        and keeps_blocks(layer, nn.TransformerDecoderLayer)
        and all(is_plain(each, modules.MultiheadAttention) for each in (layer.self_attn, layer.multihead_attn))
        for layer in decoder.layers
    )


def _sublayers_for_one_token(
    index: int, layer: Any, cache: Cache, memory: Tensor, padding: Tensor
) -> list[blocks.Sublayer]:
    """A decoder layer that projects the source once, and each token of the target once."""
    own, cross = layer.self_attn, layer.multihead_attn
    for_queries, *for_source = zip(cross.in_proj_weight.chunk(3), cross.in_proj_bias.chunk(3), strict=True)
    (keys, values), real = (functional.linear(memory, *each) for each in for_source), ~padding[:, None, None]

    def to_target(x: Tensor) -> blocks.Branch:
        qkv = functional.linear(x, own.in_proj_weight, own.in_proj_bias)
        return _output_of(own, cache.attend(index, qkv, own.head_dim, None, own.dropout * own.training))

    def to_source(x: Tensor) -> blocks.Branch:
        q = functional.linear(x, *for_queries)
        return _output_of(
            cross, attending.attend(q, keys, values, cross.head_dim, real, cross.dropout * cross.training, False)
        )

    return decoder_sublayers(layer, to_target, to_source)


def _output_of(attention: Any, heads: Tensor) -> blocks.Branch:
    return blocks.project_with(attention.out_proj.weight, attention.out_proj.bias, heads, None)
