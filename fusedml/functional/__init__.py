"""The public operations. Each checks its arguments, applies autocast, chooses a backend and calls it."""

from fusedml.functional.attention import varlen_attention, varlen_qkv_attention
from fusedml.functional.embedding import embedding_layer_norm
from fusedml.functional.feed_forward import bias_gelu, linear
from fusedml.functional.loss import linear_cross_entropy
from fusedml.functional.normalization import add_layer_norm, layer_norm

__all__ = [
    "add_layer_norm",
    "bias_gelu",
    "embedding_layer_norm",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "varlen_attention",
    "varlen_qkv_attention",
]
