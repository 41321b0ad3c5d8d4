"""A schedule that torch does not have by name."""

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def inverse_square_root(optimizer: Optimizer, warmup_steps: int) -> LambdaLR:
    """The Transformer's: up in a line to the optimizer's rate, and then down as 1 / sqrt(step)."""
    if warmup_steps < 1:
        raise ValueError(f"warmup_steps must be at least 1, not {warmup_steps}")
    return LambdaLR(optimizer, lambda step: min((step + 1) / warmup_steps, (warmup_steps / (step + 1)) ** 0.5))
