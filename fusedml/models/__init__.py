"""Models built from the fused operations, with the state-dict keys of transformers or torchvision."""

import importlib
from typing import Any

from fusedml.models.bert.config import BertConfig
from fusedml.models.bert.heads import (
    BertForQuestionAnswering,
    BertForSequenceClassification,
    BertForTokenClassification,
)
from fusedml.models.bert.masked_lm import BertForMaskedLM, BertForPreTraining
from fusedml.models.bert.model import BertModel
from fusedml.models.elmo import BidirectionalLM
from fusedml.models.gpt2.config import GPT2Config
from fusedml.models.gpt2.model import GPT2LMHeadModel
from fusedml.models.luong import LSTMSeq2Seq
from fusedml.models.recurrent import LSTMClassifier, LSTMTagger
from fusedml.models.resnet import ResNet, resnet18, resnet34, resnet50
from fusedml.models.small_cnn import SmallCNN
from fusedml.models.transformer import Seq2SeqTransformer

__all__ = [
    "BertConfig",
    "BertForMaskedLM",
    "BertForPreTraining",
    "BertForQuestionAnswering",
    "BertForSequenceClassification",
    "BertForTokenClassification",
    "BertModel",
    "BidirectionalLM",
    "GPT2Config",
    "GPT2LMHeadModel",
    "LSTMClassifier",
    "LSTMSeq2Seq",
    "LSTMTagger",
    "ResNet",
    "Seq2SeqTransformer",
    "SmallCNN",
    "resnet18",
    "resnet34",
    "resnet50",
]


def __getattr__(name: str) -> Any:
    if name != "trees":  # which imports scikit-learn, and so waits until it is wanted
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.trees")
