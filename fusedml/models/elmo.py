"""A bidirectional language model in the style of ELMo (Peters et al. 2018), on words and not characters."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from fusedml import modules
from fusedml.models.recurrent import pack_ids
from fusedml.modules import blocks


class BidirectionalLM(nn.Module):
    """Two stacks of LSTMs that share only the embeddings and the softmax, so neither sees the token that it predicts.

    `ids` is [batch, length], padded on the right, and `lengths` is best kept on the CPU.
    """

    def __init__(self, vocab_size: int, hidden_size: int = 256, num_layers: int = 2, dropout: float = 0.1) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(vocab_size, hidden_size), nn.Dropout(dropout)
        self.forward_layers, self.backward_layers = (
            nn.ModuleList(modules.LSTM(hidden_size, hidden_size) for _ in range(num_layers)) for _ in range(2)
        )
        self.output = nn.Linear(hidden_size, vocab_size)
        self.mix_logits, self.mix_scale = nn.Parameter(torch.zeros(num_layers + 1)), nn.Parameter(torch.ones(()))

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """Contextual embeddings, [batch, length, 2 * hidden_size]: a learned mix of the layers, and zero at padding."""
        packed, mirror, _ = self._pack(ids, lengths)
        shares = self.mix_scale * self.mix_logits.softmax(0)
        rightward, leftward = (
            sum(share * layer for share, layer in zip(shares, layers, strict=True))
            for layers in self._run(packed, mirror)
        )
        mixed = packed._replace(data=torch.cat([rightward, leftward[mirror]], dim=1))  # type: ignore[index, list-item]
        return pad_packed_sequence(mixed, batch_first=True, total_length=ids.shape[1])[0]

    def loss(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """The mean over both directions of predicting each next token."""
        packed, mirror, following = self._pack(ids, lengths)
        hidden = torch.cat([layers[-1] for layers in self._run(packed, mirror)])
        labels = torch.cat(
            [torch.where(following < 0, -100, each[following]) for each in (packed.data, packed.data[mirror])]
        )
        return blocks.output_loss(self.output, self.dropout(hidden), labels)

    def _pack(self, ids: Tensor, lengths: Tensor) -> tuple[PackedSequence, Tensor, Tensor]:
        """Also, for each row, the row as far from its sequence's other end, and the next row or -1."""
        packed = pack_ids(ids, lengths, most_dims=2)
        time, starts = torch.repeat_interleave(packed.batch_sizes), packed.batch_sizes.cumsum(0) - packed.batch_sizes
        sequence = torch.arange(len(time), device="cpu") - starts[time]
        left = lengths.cpu().sort(descending=True).values[sequence] - 1 - time
        following = torch.where(left > 0, starts.roll(-1)[time] + sequence, -1)
        return packed, (starts[left] + sequence).to(ids.device), following.to(ids.device)

    def _run(self, packed: PackedSequence, mirror: Tensor) -> list[list[Tensor]]:
        """Each direction's embeddings and layers, in the order in which it reads."""
        words, directions = self.embedding(packed.data), []
        for stack, x in ((self.forward_layers, words), (self.backward_layers, words[mirror])):
            layers = [x]
            for lstm in stack:
                y = lstm(PackedSequence(self.dropout(layers[-1]), packed.batch_sizes))[0].data
                layers.append(y if len(layers) == 1 else y + layers[-1])
            directions.append(layers)
        return directions
