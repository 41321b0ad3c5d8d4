"""Dynamic loss scaling for float16. Unlike GradScaler's, its state is there from the start, to capture and to save."""

import torch
from torch import Tensor

_FIRST_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 1000


class LossScale:
    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), _FIRST_SCALE, device=device)
        self.calm_steps = torch.zeros((), device=device)

    def step(self, optimizer: torch.optim.Optimizer, grads: list[Tensor]) -> None:
        """Skips the step and halves the scale if a gradient overflowed, and doubles it after a long run of none."""
        overflowed = ~torch.nn.utils.get_total_norm(grads, torch.inf).isfinite()
        optimizer.grad_scale, optimizer.found_inf = self.scale, overflowed.float()  # type: ignore[attr-defined]
        optimizer.step()
        self.calm_steps.add_(1).mul_(~overflowed).remainder_(_STEPS_BEFORE_GROWTH)
        self.scale.mul_(torch.where(overflowed, 0.5, torch.where(self.calm_steps == 0, 2.0, 1.0)))
