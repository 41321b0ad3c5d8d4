"""BERT with its masked-language-model head."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedml import functional
from fusedml.models.bert.config import BertConfig
from fusedml.models.bert.layers import DenseGelu
from fusedml.models.bert.model import BertModel, PackedBatch
from fusedml.models.bert.pretrained import PretrainedBert
from fusedml.models.outputs import HeadOutput
from fusedml.modules import LayerNorm, blocks
from fusedml.modules.hooks import is_plain_linear

IGNORED = -100


class Transform(DenseGelu):
    def __init__(self, config: BertConfig) -> None:
        super().__init__(config.hidden_size, config)
        self.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.LayerNorm(super().forward(x))


class Predictions(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.transform = Transform(config)
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size)
        # transformers has the bias under both names, as one tensor only if the word embeddings are tied.
        self.bias = self.decoder.bias if config.tie_word_embeddings else nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, hidden: Tensor) -> Tensor:
        return blocks.apply_linear(self.decoder, self.transform(hidden))

    def loss(self, hidden: Tensor, labels: Tensor, reduction: str) -> Tensor:
        hidden, decoder = self.transform(hidden), self.decoder
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        if not is_plain_linear(decoder):
            return functional.cross_entropy(decoder(hidden).to(dtype), labels.long(), reduction=reduction)
        return functional.linear_cross_entropy(
            hidden, decoder.weight, decoder.bias, labels, IGNORED, reduction, dtype=dtype
        )


class Heads(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.predictions = Predictions(config)


class BertForMaskedLM(PretrainedBert):
    """transformers' BertForMaskedLM, except for two things that save most of the work.

    Logits at padded positions are zero unless they have labels. In training mode with `labels`, the head runs
    on labelled positions alone, and `logits` is None.
    """

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.bert = BertModel(self.config, add_pooling_layer=False)
        self.cls = Heads(self.config)
        self._initialize(self.cls)
        if self.config.tie_word_embeddings:
            self.cls.predictions.decoder.weight = self.bert.embeddings.word_embeddings.weight

    def summed_loss(self, batch: PackedBatch, slots: Tensor, labels: Tensor) -> Tensor:
        """The loss at the distinct tokens `slots`. Shapes are fixed and nothing is read back, for CUDA graphs."""
        slots, order = slots.sort()
        return self.cls.predictions.loss(self.bert.encode_at(batch, slots), labels[order], "sum")

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        output_hidden_states = self._wants_hidden_states(output_hidden_states, output_attentions)
        words = inputs_embeds if input_ids is None else input_ids
        if labels is not None and words is not None and labels.shape != words.shape[:2]:
            raise ValueError(f"labels must have shape {list(words.shape[:2])}, not {list(labels.shape)}")
        wanted = None if labels is None else labels != IGNORED
        batch, packing = self.bert.pack(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, wanted)
        loss_only = labels is not None and self.training and not output_hidden_states
        states = [] if loss_only else self.bert.encode(batch, output_hidden_states)

        head, loss, logits = self.cls.predictions, None, None
        if labels is not None:
            labels = packing.pack(labels)
            slots = (labels != IGNORED).nonzero()[:, 0]
            hidden = self.bert.encode_at(batch, slots) if loss_only else states[-1].index_select(0, slots)
            loss = head.loss(hidden, labels[slots], "mean")
        if labels is None or not self.training:
            logits = packing.unpack(head(states[-1]))
        output = HeadOutput.of(loss, logits, tuple(map(packing.unpack, states)) if output_hidden_states else None)
        return output.to_tuple() if return_dict is False else output
