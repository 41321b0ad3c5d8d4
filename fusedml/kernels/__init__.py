"""Triton kernels. Each function here has a twin of the same signature in `fusedml.reference`.

They trust their arguments: `fusedml.functional` has checked them.
"""

from fusedml.kernels.attention import dense_attention, varlen_attention
from fusedml.kernels.batch_norm import batch_norm
from fusedml.kernels.bias_activation import bias_activation
from fusedml.kernels.crf import crf_decode, crf_log_likelihood
from fusedml.kernels.cross_entropy import cross_entropy
from fusedml.kernels.embedding import embedding_layer_norm
from fusedml.kernels.gradient_norm import gradient_norm
from fusedml.kernels.layer_norm import add_layer_norm
from fusedml.kernels.linear_cross_entropy import linear_cross_entropy
from fusedml.kernels.optimizer_step import optimizer_step
from fusedml.kernels.recurrence import recurrence
from fusedml.kernels.trees.binning import bin_values
from fusedml.kernels.trees.histogram import histograms
from fusedml.kernels.trees.partition import partition
from fusedml.kernels.trees.predict import forest_sums
from fusedml.kernels.trees.split import best_splits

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
    "linear_cross_entropy",
    "optimizer_step",
    "partition",
    "recurrence",
    "varlen_attention",
]
