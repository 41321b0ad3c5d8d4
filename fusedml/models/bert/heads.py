"""BERT with a head for a task. Each is transformers' class of the same name, but for what it says of padding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedml.models.bert.config import BertConfig
from fusedml.models.bert.masked_lm import IGNORED
from fusedml.models.bert.model import BertModel, PackedBatch, PretrainedBert
from fusedml.models.outputs import HeadOutput, SpanOutput


def _classifier_dropout(config: BertConfig) -> nn.Dropout:
    return nn.Dropout(config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout)


class BertForSequenceClassification(PretrainedBert):
    """For single texts or pairs. The last layer computes first tokens alone, unless hidden states are asked for."""

    _ADDED_FOR_A_TASK = ("bert.pooler", "classifier")

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.bert = BertModel(self.config)
        self.dropout = _classifier_dropout(self.config)
        self.classifier = nn.Linear(self.config.hidden_size, len(self.config.label_names))
        self.reset_classifier()

    def reset_classifier(self) -> None:
        self._initialize(self.classifier)

    def logits_at(self, batch: PackedBatch, firsts: Tensor) -> Tensor:
        """For the sequences that open at these ascending tokens. Nothing is read back, for CUDA graphs."""
        return self._classify(self.bert.encode_at(batch, firsts))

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
        batch, packing = self.bert.pack(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        states = None
        if self._wants_hidden_states(output_hidden_states, output_attentions):
            states = tuple(map(packing.unpack, self.bert.encode(batch, every_layer=True)))
            logits = self._classify(states[-1][:, 0])
        else:
            logits = self.logits_at(batch, packing.firsts())
        return HeadOutput.of(None if labels is None else self._loss(logits, labels), logits, states).given(return_dict)

    def _classify(self, firsts: Tensor) -> Tensor:
        return self.classifier(self.dropout(self.bert.pool(firsts)))

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits, kind = _at_least_float32(logits), self.config.problem_type
        if kind == "regression" or (kind is None and logits.shape[1] == 1):
            return F.mse_loss(logits, labels.view_as(logits).to(logits.dtype))
        if kind == "multi_label_classification" or (kind is None and labels.dtype not in (torch.int32, torch.int64)):
            return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
        return F.cross_entropy(logits, labels.flatten().long())


class BertForTokenClassification(PretrainedBert):
    """Logits at padded positions are zero unless they have labels."""

    _ADDED_FOR_A_TASK = ("classifier",)

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.bert = BertModel(self.config, add_pooling_layer=False)
        self.dropout = _classifier_dropout(self.config)
        self.classifier = nn.Linear(self.config.hidden_size, len(self.config.label_names))
        self._initialize(self.classifier)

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
        wanted = None if labels is None else labels != IGNORED
        batch, packing = self.bert.pack(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, wanted)
        states = self.bert.encode(batch, every_layer)
        logits = self.classifier(self.dropout(states[-1]))
        loss = None if labels is None else F.cross_entropy(_at_least_float32(logits), packing.pack(labels).long())
        hidden_states = tuple(map(packing.unpack, states)) if every_layer else None
        return HeadOutput.of(loss, packing.unpack(logits), hidden_states).given(return_dict)


class BertForQuestionAnswering(PretrainedBert):
    """Padding is computed, because transformers' loss takes its softmax over that too."""

    _ADDED_FOR_A_TASK = ("qa_outputs",)

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.bert = BertModel(self.config, add_pooling_layer=False)
        self.qa_outputs = nn.Linear(self.config.hidden_size, 2)
        self._initialize(self.qa_outputs)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        every_layer = self._wants_hidden_states(output_hidden_states, output_attentions)
        batch, packing = self.bert.pack(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, True)
        states = self.bert.encode(batch, every_layer)
        start, end = (logits.contiguous() for logits in packing.unpack(self.qa_outputs(states[-1])).unbind(-1))
        loss = None
        if start_positions is not None and end_positions is not None:
            loss = (_position_loss(start, start_positions) + _position_loss(end, end_positions)) / 2
        hidden_states = tuple(map(packing.unpack, states)) if every_layer else None
        return SpanOutput.of(loss, start, end, hidden_states).given(return_dict)


def _position_loss(logits: Tensor, positions: Tensor) -> Tensor:
    """An answer that lies past the end, having been truncated away, does not count."""
    length = logits.shape[1]
    return F.cross_entropy(_at_least_float32(logits), positions.flatten().clamp(0, length).long(), ignore_index=length)


def _at_least_float32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
