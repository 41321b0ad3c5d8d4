"""Subclasses of torch's modules, with their arguments, defaults and state-dict keys, that run the fused kernels."""

from fusedml.modules.attention import MultiheadAttention
from fusedml.modules.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, BatchNormAct2d
from fusedml.modules.crf import CRF
from fusedml.modules.loss import CrossEntropyLoss
from fusedml.modules.normalization import AddLayerNorm, LayerNorm
from fusedml.modules.recurrent import GRU, LSTM, RNN
from fusedml.modules.transformer import TransformerDecoderLayer, TransformerEncoderLayer

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "RNN",
    "AddLayerNorm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BatchNormAct2d",
    "CrossEntropyLoss",
    "LayerNorm",
    "MultiheadAttention",
    "TransformerDecoderLayer",
    "TransformerEncoderLayer",
]
