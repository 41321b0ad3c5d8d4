"""The kernels' operations in plain PyTorch. They run wherever a kernel does not, and in any dtype."""

from fusedml.reference.adamw import adamw_step, gradient_norm
from fusedml.reference.attention import varlen_attention
from fusedml.reference.linear import linear
from fusedml.reference.linear_cross_entropy import linear_cross_entropy
from fusedml.reference.row_wise import add_layer_norm, bias_gelu, embedding_layer_norm

__all__ = [
    "adamw_step",
    "add_layer_norm",
    "bias_gelu",
    "embedding_layer_norm",
    "gradient_norm",
    "linear",
    "linear_cross_entropy",
    "varlen_attention",
]
