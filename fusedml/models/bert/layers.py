"""BERT's embeddings and layers, on packed tokens. The nesting of modules is what gives transformers' keys."""

import torch
from torch import Tensor, nn

from fusedml import functional
from fusedml.models.bert.config import BertConfig
from fusedml.modules import attending, blocks
from fusedml.modules.hooks import is_observed, is_plain
from fusedml.modules.packing import Sequences


class Embeddings(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.word_embeddings = nn.Embedding(config.vocab_size, width, config.pad_token_id)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, width)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, width)
        self.LayerNorm = nn.LayerNorm(width, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, words: Tensor, position_ids: Tensor, token_type_ids: Tensor) -> Tensor:
        """`words` is ids, or else each token's embedding."""
        table, padding_idx = self.word_embeddings.weight, self.word_embeddings.padding_idx
        if words.is_floating_point():
            table, padding_idx = words.to(table.dtype), None
            words = torch.arange(table.shape[0], device=table.device)
        return functional.embedding_layer_norm(
            [words, position_ids, token_type_ids],
            [table, self.position_embeddings.weight, self.token_type_embeddings.weight],
            self.LayerNorm.weight,
            self.LayerNorm.bias,
            self.LayerNorm.eps,
            blocks.rate_of(self.dropout),
            padding_idx,
        )


class SelfAttention(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)
        self.head_size = config.hidden_size // config.num_attention_heads

    def forward(self, hidden: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        projections = self.query, self.key, self.value
        return attending.self_attention(hidden, projections, self.head_size, sequences, blocks.rate_of(self.dropout))


class DenseAddNorm(nn.Module):
    def __init__(self, in_features: int, config: BertConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(in_features, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return blocks.add_and_normalize(blocks.project(self.dense, x), self.dropout, residual, self.LayerNorm)


class DenseGelu(nn.Module):
    def __init__(self, out_features: int, config: BertConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, out_features)
        self.activation = nn.GELU(config.gelu_approximation)

    def forward(self, x: Tensor) -> Tensor:
        return blocks.activated(x, self.dense, self.activation)


class Attention(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.self = SelfAttention(config)
        self.output = DenseAddNorm(config.hidden_size, config)

    def forward(self, hidden: Tensor, sequences: Sequences) -> Tensor:
        return self.output(*self.self(hidden, sequences))


class Layer(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.intermediate = DenseGelu(config.intermediate_size, config)
        self.output = DenseAddNorm(config.intermediate_size, config)

    def forward(self, hidden: Tensor, sequences: Sequences) -> Tensor:
        hidden, up, down = self.attention(hidden, sequences), self.intermediate, self.output
        if not (is_plain(up, DenseGelu) and is_plain(down, DenseAddNorm)):
            return down(up(hidden), hidden)
        block = blocks.FeedForward(up.dense, up.activation, down.dense)
        return blocks.post_norm(hidden, block, down.dropout, down.LayerNorm)


class Encoder(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.layer = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))

    def forward(self, hidden: Tensor, sequences: Sequences, every_layer: bool = False) -> list[Tensor]:
        """The last layer's output or, with `every_layer`, the input and each layer's output.

        Any picks in `sequences` apply to the last layer.
        """
        earlier, whole = [], sequences._replace(picks=None)
        if sequences.picks is not None and any(map(is_observed, self.layer[-1].modules())):  # it should see every token
            return [self.forward(hidden, whole)[-1].index_select(0, sequences.picks.slots)]
        for count, layer in enumerate(self.layer, 1):
            if every_layer:
                earlier.append(hidden)
            hidden = layer(hidden, sequences if count == len(self.layer) else whole)
        return [*earlier, hidden]
