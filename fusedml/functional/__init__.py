"""The public operations. Each checks its arguments, applies autocast, chooses a backend and calls it."""

from fusedml.functional.attention import qkv_attention, scaled_dot_product_attention
from fusedml.functional.embedding import embedding_layer_norm
from fusedml.functional.feed_forward import bias_gelu, bias_relu, linear
from fusedml.functional.loss import cross_entropy, linear_cross_entropy
from fusedml.functional.normalization import add_layer_norm, add_layer_norm_with_sum, layer_norm
from fusedml.functional.sublayers import feed_forward_layer_norm, joint_linear, linear_add_layer_norm
from fusedml.functional.varlen import varlen_attention, varlen_cross_attention, varlen_qkv_attention

__all__ = [
    "add_layer_norm",
    "add_layer_norm_with_sum",
    "bias_gelu",
    "bias_relu",
    "cross_entropy",
    "embedding_layer_norm",
    "feed_forward_layer_norm",
    "joint_linear",
    "layer_norm",
    "linear",
    "linear_add_layer_norm",
    "linear_cross_entropy",
    "qkv_attention",
    "scaled_dot_product_attention",
    "varlen_attention",
    "varlen_cross_attention",
    "varlen_qkv_attention",
]
