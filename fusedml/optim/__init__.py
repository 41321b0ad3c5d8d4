"""Fused optimizers. They work with the schedules in `torch.optim.lr_scheduler`."""

from fusedml.optim.adamw import AdamW

__all__ = ["AdamW"]
