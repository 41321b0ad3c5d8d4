"""Models built from the fused operations, with transformers' state-dict keys and folder format."""

from fusedml.models.bert.config import BertConfig
from fusedml.models.bert.heads import (
    BertForQuestionAnswering,
    BertForSequenceClassification,
    BertForTokenClassification,
)
from fusedml.models.bert.masked_lm import BertForMaskedLM, BertForPreTraining
from fusedml.models.bert.model import BertModel

__all__ = [
    "BertConfig",
    "BertForMaskedLM",
    "BertForPreTraining",
    "BertForQuestionAnswering",
    "BertForSequenceClassification",
    "BertForTokenClassification",
    "BertModel",
]
