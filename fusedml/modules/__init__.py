"""Subclasses of torch's modules, with their arguments, defaults and state-dict keys, that run the fused kernels."""

from fusedml.modules.attention import MultiheadAttention
from fusedml.modules.loss import CrossEntropyLoss
from fusedml.modules.normalization import AddLayerNorm, LayerNorm
from fusedml.modules.transformer import TransformerDecoderLayer, TransformerEncoderLayer

__all__ = [
    "AddLayerNorm",
    "CrossEntropyLoss",
    "LayerNorm",
    "MultiheadAttention",
    "TransformerDecoderLayer",
    "TransformerEncoderLayer",
]
