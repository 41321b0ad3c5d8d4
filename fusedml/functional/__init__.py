"""The public operations. Each checks its arguments, applies autocast, chooses a backend and calls it."""

from fusedml.functional.attention import qkv_attention, scaled_dot_product_attention
from fusedml.functional.batch_norm import batch_norm, batch_norm_act
from fusedml.functional.crf import crf_decode, crf_log_likelihood
from fusedml.functional.embedding import embedding_layer_norm
from fusedml.functional.feed_forward import bias_gelu, bias_relu, linear
from fusedml.functional.loss import cross_entropy, linear_cross_entropy
from fusedml.functional.normalization import add_layer_norm, add_layer_norm_with_sum, layer_norm
from fusedml.functional.recurrent import RecurrentWeights, recurrent_layer
from fusedml.functional.sublayers import feed_forward_layer_norm, joint_linear, linear_add_layer_norm
from fusedml.functional.trees import Split, best_split, histogram
from fusedml.functional.varlen import varlen_attention, varlen_cross_attention, varlen_qkv_attention

__all__ = [
    "RecurrentWeights",
    "Split",
    "add_layer_norm",
    "add_layer_norm_with_sum",
    "batch_norm",
    "batch_norm_act",
    "best_split",
    "bias_gelu",
    "bias_relu",
    "crf_decode",
    "crf_log_likelihood",
    "cross_entropy",
    "embedding_layer_norm",
    "feed_forward_layer_norm",
    "histogram",
    "joint_linear",
    "layer_norm",
    "linear",
    "linear_add_layer_norm",
    "linear_cross_entropy",
    "qkv_attention",
    "recurrent_layer",
    "scaled_dot_product_attention",
    "varlen_attention",
    "varlen_cross_attention",
    "varlen_qkv_attention",
]
