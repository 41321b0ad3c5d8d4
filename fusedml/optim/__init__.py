"""Fused optimizers, with torch's arguments and state dicts."""

from fusedml.optim.optimizers import SGD, Adagrad, Adam, AdamW, RMSprop
from fusedml.optim.schedules import inverse_square_root

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop", "inverse_square_root"]
