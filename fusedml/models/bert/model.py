"""The BERT encoder. It packs a padded batch first, so no work is spent on padding."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fusedml.models.bert.config import BertConfig
from fusedml.models.bert.layers import Embeddings, Encoder
from fusedml.models.outputs import EncoderOutput
from fusedml.models.pretrained import Pretrained
from fusedml.modules.packing import Packing, Sequences


class PackedBatch(NamedTuple):
    """Sequences end to end. The first three fields have a row for each token."""

    words: Tensor  # ids, or embeddings
    position_ids: Tensor
    token_type_ids: Tensor
    sequences: Sequences


class PretrainedBert(Pretrained):
    config: BertConfig
    _CONFIG, _BASE = BertConfig, "bert"


class Pooler(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.dense(hidden[:, 0]).tanh()


class BertModel(PretrainedBert):
    """transformers' BertModel, except that hidden states at padded positions are zero.

    The exception is a padded position that the pooler reads, which is computed as transformers does.
    """

    def __init__(self, config: BertConfig, add_pooling_layer: bool = True) -> None:
        super().__init__(config)
        self.embeddings = Embeddings(self.config)
        self.encoder = Encoder(self.config)
        self.pooler = Pooler(self.config) if add_pooling_layer else None
        self._initialize(self)

    @classmethod
    def _to_hold(cls, config: BertConfig, weights: dict[str, Tensor]) -> Self:
        # A masked-LM checkpoint has no pooler, and a random one would give outputs that mean nothing.
        return cls(config, add_pooling_layer="pooler.dense.weight" in weights)

    def encode(self, batch: PackedBatch, every_layer: bool = False) -> list[Tensor]:
        """Hidden states as [tokens, width], the last layer's last. This reads nothing back from the device."""
        hidden = self.embeddings(batch.words, batch.position_ids, batch.token_type_ids)
        return self.encoder(hidden, batch.sequences, every_layer)

    def pool(self, firsts: Any) -> Tensor:
        """The pooler's output, from the last hidden state of each sequence's first token."""
        assert self.pooler is not None
        return self.pooler(firsts[:, None])

    def encode_at(self, batch: PackedBatch, slots: Tensor) -> Tensor:
        """The last hidden state at these ascending tokens, which are all that the last layer then computes."""
        return self.encode(batch._replace(sequences=batch.sequences.picking(slots)))[-1]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        output_hidden_states = self._wants_hidden_states(output_hidden_states, output_attentions)
        batch, packing = self.pack(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        states = tuple(map(packing.unpack, self.encode(batch, output_hidden_states)))
        pooled = None if self.pooler is None else self.pooler(states[-1])
        return EncoderOutput.of(states[-1], pooled, states if output_hidden_states else None).given(return_dict)

    def pack(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        wanted: Tensor | bool | None = None,
    ) -> tuple[PackedBatch, Packing]:
        """Packs transformers' padded inputs. `wanted` marks positions to compute even if they are padding."""
        words = self._checked_words(input_ids, inputs_embeds)
        (batch, length), device = words.shape[:2], words.device
        if isinstance(wanted, bool):
            wanted = torch.full((batch, length), wanted, device=device)
        elif wanted is not None and wanted.shape != (batch, length):
            raise ValueError(f"labels must have shape {[batch, length]}, not {list(wanted.shape)}")
        if position_ids is None:
            if length > (positions := self.config.max_position_embeddings):
                raise ValueError(f"the batch is {length} tokens long, and the model has {positions} positions")
            position_ids = torch.arange(length, device=device)
        if token_type_ids is None:
            token_type_ids = position_ids.new_zeros(length)

        if attention_mask is None:
            packing = Packing.whole(batch, length, device)
        else:
            if self.pooler is not None:
                first = torch.arange(length, device=device) == 0
                wanted = first if wanted is None else wanted | first
            packing = Packing.from_mask(_per_token("attention_mask", attention_mask, words) != 0, wanted, device)
        position_ids = packing.pack(_per_token("position_ids", position_ids, words))
        token_type_ids = packing.pack(_per_token("token_type_ids", token_type_ids, words))
        return PackedBatch(packing.pack(words), position_ids, token_type_ids, packing.sequences), packing

    def _checked_words(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if input_ids is not None and inputs_embeds is None:
            if input_ids.ndim != 2 or input_ids.is_floating_point():
                raise ValueError(
                    f"input_ids must be integers of [batch, length], not {input_ids.dtype} {list(input_ids.shape)}"
                )
            return input_ids
        if inputs_embeds is not None and input_ids is None:
            if inputs_embeds.shape[2:] != (width := self.config.hidden_size,):
                raise ValueError(f"inputs_embeds must be [batch, length, {width}], not {list(inputs_embeds.shape)}")
            return inputs_embeds
        raise ValueError("give exactly one of input_ids and inputs_embeds")


def _per_token(name: str, tensor: Tensor, words: Tensor) -> Tensor:
    batch, length = words.shape[:2]
    if tensor.shape not in ((batch, length), (1, length), (length,)):
        raise ValueError(f"{name} must have shape [{batch}, {length}], not {list(tensor.shape)}")
    return tensor.expand(batch, length)
