"""Changing a model that the user already has, in place, so that it runs the fused kernels."""

from fusedml.patching.apply import patch, unpatch
from fusedml.patching.explanation import explain

__all__ = ["explain", "patch", "unpatch"]
