"""The sequence models in plain PyTorch, with the same keys: the benchmarks' peers, and the tests' references."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def _next_token_loss(logits: Tensor, target: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), target[:, 1:].flatten(), ignore_index=0, label_smoothing=smoothing)


def _through(lstm: nn.Module, x: Tensor, lengths: Tensor) -> tuple[Tensor, Any]:
    output, last = lstm(pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(output, batch_first=True, total_length=x.shape[1])[0], last


class Transformer(nn.Module):
    def __init__(self, vocab: int, width: int, heads: int, layers: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.source_embedding, self.target_embedding = nn.Embedding(vocab, width), nn.Embedding(vocab, width)
        self.transformer = nn.Transformer(width, heads, layers, layers, inner, dropout, batch_first=True)
        self.output, self.dropout = nn.Linear(width, vocab), nn.Dropout(dropout)

    def loss(self, source: Tensor, target: Tensor) -> Tensor:
        x, y, padding = (
            self._placed(self.source_embedding(source)),
            self._placed(self.target_embedding(target[:, :-1])),
            source == 0,
        )
        future = nn.Transformer.generate_square_subsequent_mask(y.shape[1], y.device)
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding, "tgt_is_causal": True}
        return _next_token_loss(self.output(self.transformer(x, y, tgt_mask=future, **masks)), target, 0.1)

    def _placed(self, words: Tensor) -> Tensor:
        position, feature = (torch.arange(size, device=words.device) for size in words.shape[1:])
        angles = position[:, None] / 10000 ** (feature // 2 * 2 / words.shape[2])
        return self.dropout(words * words.shape[2] ** 0.5 + torch.where(feature % 2 == 0, angles.sin(), angles.cos()))


class Luong(nn.Module):
    def __init__(self, vocab: int, width: int, layers: int) -> None:
        super().__init__()
        self.source_embedding, self.target_embedding = nn.Embedding(vocab, width), nn.Embedding(vocab, width)
        self.encoder = nn.LSTM(width, width // 2, layers, batch_first=True, bidirectional=True)
        self.decoder = nn.LSTM(width, width, layers, batch_first=True)
        self.keys, self.combine = nn.Linear(width, width, bias=False), nn.Linear(2 * width, width)
        self.output = nn.Linear(width, vocab)

    def attend(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, the encoder's states and the decoder's."""
        memory, lasts = _through(self.encoder, self.source_embedding(source), (source != 0).sum(1))
        firsts = tuple(each.unflatten(0, (-1, 2)).transpose(1, 2).flatten(2) for each in lasts)
        hidden = self.decoder(self.target_embedding(target), firsts)[0]
        return (hidden @ self.keys(memory).mT).masked_fill(source[:, None] == 0, -torch.inf).softmax(2), memory, hidden

    def loss(self, source: Tensor, target: Tensor) -> Tensor:
        weights, memory, hidden = self.attend(source, target[:, :-1])
        return _next_token_loss(self.output(self.combine(torch.cat([weights @ memory, hidden], dim=2)).tanh()), target)


class Elmo(nn.Module):
    def __init__(self, vocab: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.output = nn.Embedding(vocab, width), nn.Linear(width, vocab)
        self.forward_layers = nn.ModuleList(nn.LSTM(width, width) for _ in range(layers))
        self.backward_layers = nn.ModuleList(nn.LSTM(width, width) for _ in range(layers))
        self.mix_logits, self.mix_scale = nn.Parameter(torch.zeros(layers + 1)), nn.Parameter(torch.ones(()))

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        mirror, real = self._mirror(ids, lengths)
        rightward = torch.stack(self._layers(self.forward_layers, ids, lengths), dim=3)
        leftward = torch.stack(self._layers(self.backward_layers, ids[mirror], lengths), dim=3)[mirror]
        return torch.cat([rightward, leftward], dim=2) @ self.mix_logits.softmax(0) * self.mix_scale * real[..., None]

    def loss(self, ids: Tensor, lengths: Tensor) -> Tensor:
        (mirror, real), losses = self._mirror(ids, lengths), []
        for stack, read in ((self.forward_layers, ids), (self.backward_layers, ids[mirror])):
            hidden = self._layers(stack, read, lengths)[-1][:, :-1][real[:, 1:]]
            losses.append(F.cross_entropy(self.output(hidden), read[:, 1:][real[:, 1:]]))
        return (losses[0] + losses[1]) / 2

    def _mirror(self, ids: Tensor, lengths: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        from_end = lengths.to(ids.device)[:, None] - 1 - torch.arange(ids.shape[1], device=ids.device)
        return (torch.arange(len(ids), device=ids.device)[:, None], from_end), from_end >= 0

    def _layers(self, stack: nn.ModuleList, ids: Tensor, lengths: Tensor) -> list[Tensor]:
        layers = [self.embedding(ids)]
        for depth, lstm in enumerate(stack):
            output = _through(lstm, layers[-1], lengths)[0]
            layers.append(output + layers[-1] if depth else output)
        return layers
