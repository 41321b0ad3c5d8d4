"""The kernels' operations in plain PyTorch. They run wherever a kernel does not, and in any dtype."""

from fusedml.reference.attention import dense_attention, varlen_attention
from fusedml.reference.batch_norm import batch_norm
from fusedml.reference.crf import crf_decode, crf_log_likelihood
from fusedml.reference.cross_entropy import cross_entropy, linear_cross_entropy
from fusedml.reference.linear import linear
from fusedml.reference.optimizer_step import gradient_norm, optimizer_step
from fusedml.reference.recurrence import recurrence
from fusedml.reference.row_wise import add_layer_norm, bias_activation, embedding_layer_norm
from fusedml.reference.trees import best_splits, bin_values, forest_sums, histograms, partition

__all__ = [
    "add_layer_norm",
    "batch_norm",
    "best_splits",
    "bias_activation",
    "bin_values",
    "crf_decode",
    "crf_log_likelihood",
    "cross_entropy",
    "dense_attention",
    "embedding_layer_norm",
    "forest_sums",
    "gradient_norm",
    "histograms",
    "linear",
    "linear_cross_entropy",
    "optimizer_step",
    "partition",
    "recurrence",
    "varlen_attention",
]
