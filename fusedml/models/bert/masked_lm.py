"""BERT with its pretraining heads."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedml.models.bert.config import BertConfig
from fusedml.models.bert.layers import DenseGelu
from fusedml.models.bert.model import BertModel, PackedBatch, PretrainedBert
from fusedml.models.outputs import HeadOutput, PreTrainingOutput
from fusedml.modules import LayerNorm, blocks

IGNORED = -100

Inputs = tuple[
    Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None
]  # as `BertModel.pack` takes them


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
        return blocks.output_loss(self.decoder, self.transform(hidden), labels, reduction)


class Heads(nn.Module):
    def __init__(self, config: BertConfig, next_sentence: bool) -> None:
        super().__init__()
        self.predictions = Predictions(config)
        if next_sentence:
            self.seq_relationship = nn.Linear(config.hidden_size, 2)


class _WithPredictions(PretrainedBert):
    """Logits at padded positions are zero unless they have labels. In training mode with labels, the last layer and
    the head run on labelled positions alone, and there are no logits for tokens.
    """

    _ADDED_FOR_PRETRAINING = ("bert.pooler", "cls.predictions", "cls.seq_relationship")

    def __init__(self, config: BertConfig, next_sentence: bool) -> None:
        super().__init__(config)
        self.bert = BertModel(self.config, add_pooling_layer=next_sentence)
        self.cls = Heads(self.config, next_sentence)
        self._initialize(self.cls)
        if self.config.tie_word_embeddings:
            self.cls.predictions.decoder.weight = self.bert.embeddings.word_embeddings.weight

    def _predict(
        self, inputs: Inputs, labels: Tensor | None, every_layer: bool
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None, tuple[Tensor, ...] | None]:
        """The loss, the logits, the first tokens' last hidden states if there is a pooler, and all hidden states."""
        batch, packing = self.bert.pack(*inputs, None if labels is None else labels != IGNORED)
        firsts = None if self.bert.pooler is None else packing.firsts()
        labels = None if labels is None else packing.pack(labels)
        states = None
        if labels is not None and self.training and not every_layer:
            read = labels != IGNORED
            slots = (read if firsts is None else read.index_fill(0, firsts, True)).nonzero()[:, 0]
            last, labels = self.bert.encode_at(batch, slots), labels[slots]
            firsts = None if firsts is None else torch.searchsorted(slots, firsts)
        else:
            states = self.bert.encode(batch, every_layer)
            last = states[-1]

        head, loss, logits = self.cls.predictions, None, None
        if labels is not None:
            slots = (labels != IGNORED).nonzero()[:, 0]
            loss = head.loss(last.index_select(0, slots), labels[slots], "mean")
        if labels is None or not self.training:
            logits = packing.unpack(head(last))
        hidden_states = tuple(map(packing.unpack, states)) if states and every_layer else None
        return loss, logits, None if firsts is None else last.index_select(0, firsts), hidden_states


class BertForMaskedLM(_WithPredictions):
    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, next_sentence=False)

    def summed_losses(self, batch: PackedBatch, slots: Tensor, labels: Tensor) -> Tensor:
        """The loss at the ascending tokens `slots`, as a vector of one. Nothing is read back, for CUDA graphs."""
        return self.cls.predictions.loss(self.bert.encode_at(batch, slots), labels, "sum")[None]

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
        every_layer = self._wants_hidden_states(output_hidden_states, output_attentions)
        inputs = input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds
        loss, logits, _, states = self._predict(inputs, labels, every_layer)
        return HeadOutput.of(loss, logits, states).given(return_dict)


class BertForPreTraining(_WithPredictions):
    """With next-sentence prediction too. As in transformers, there is a loss only given both kinds of label."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, next_sentence=True)

    def summed_losses(
        self, batch: PackedBatch, slots: Tensor, labels: Tensor, firsts: Tensor, next_labels: Tensor
    ) -> Tensor:
        """Both losses. `firsts` says which of the slots open a sequence."""
        hidden = self.bert.encode_at(batch, slots)
        next_logits = self.cls.seq_relationship(self.bert.pool(hidden.index_select(0, firsts)))
        next_loss = F.cross_entropy(next_logits.float(), next_labels.long(), reduction="sum")
        return torch.stack([self.cls.predictions.loss(hidden, labels, "sum"), next_loss])

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        next_sentence_label: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        every_layer = self._wants_hidden_states(output_hidden_states, output_attentions)
        inputs = input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds
        loss, logits, firsts, states = self._predict(
            inputs, None if next_sentence_label is None else labels, every_layer
        )
        next_logits = self.cls.seq_relationship(self.bert.pool(firsts))
        if loss is not None and next_sentence_label is not None:
            loss = loss + F.cross_entropy(next_logits.to(loss.dtype), next_sentence_label.flatten().long())
        return PreTrainingOutput.of(loss, logits, next_logits, states).given(return_dict)
