"""Models built from the fused operations, with the state-dict keys of transformers or torchvision."""

from fusedml.models.bert.config import BertConfig
from fusedml.models.bert.heads import (
    BertForQuestionAnswering,
    BertForSequenceClassification,
    BertForTokenClassification,
)
from fusedml.models.bert.masked_lm import BertForMaskedLM, BertForPreTraining
from fusedml.models.bert.model import BertModel
from fusedml.models.recurrent import LSTMClassifier, LSTMTagger
from fusedml.models.resnet import ResNet, resnet18, resnet34, resnet50
from fusedml.models.small_cnn import SmallCNN

__all__ = [
    "BertConfig",
    "BertForMaskedLM",
    "BertForPreTraining",
    "BertForQuestionAnswering",
    "BertForSequenceClassification",
    "BertForTokenClassification",
    "BertModel",
    "LSTMClassifier",
    "LSTMTagger",
    "ResNet",
    "SmallCNN",
    "resnet18",
    "resnet34",
    "resnet50",
]
