"""The kernels' operations in plain PyTorch. They run wherever a kernel does not, and in any dtype."""

from fusedml.reference.adamw import adamw_step, gradient_norm
from fusedml.reference.attention import dense_attention, varlen_attention
from fusedml.reference.batch_norm import batch_norm
from fusedml.reference.crf import crf_decode, crf_log_likelihood
from fusedml.reference.cross_entropy import cross_entropy, linear_cross_entropy
from fusedml.reference.linear import linear
from fusedml.reference.recurrence import recurrence
from fusedml.reference.row_wise import add_layer_norm, bias_activation, embedding_layer_norm

__all__ = [
    "adamw_step",
    "add_layer_norm",
    "batch_norm",
    "bias_activation",
    "crf_decode",
    "crf_log_likelihood",
    "cross_entropy",
    "dense_attention",
    "embedding_layer_norm",
    "gradient_norm",
    "linear",
    "linear_cross_entropy",
    "recurrence",
    "varlen_attention",
]
