"""Kernels that fuse across matrix products, for half precision and rows narrow enough to fit in one tile.

At such widths a product is bound by memory, so the time goes with the number of passes over the activations. These
have no twins in `fusedml.reference`: `fusedml.functional` composes the same results from single operations.
"""

from fusedml.kernels.fusions.feed_forward import feed_forward_layer_norm
from fusedml.kernels.fusions.joint_linear import joint_linear
from fusedml.kernels.fusions.linear_norm import linear_add_layer_norm

__all__ = ["feed_forward_layer_norm", "joint_linear", "linear_add_layer_norm"]
