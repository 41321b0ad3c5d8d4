"""One optimizer step after another, for any model and loss, with no host read between reports."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusedml import backend, optim
from fusedml.training.graph import capture

_WARMUP_SHARE = 0.1


class Trainer:
    """AdamW with clipping, warm-up and linear decay.

    With the kernels on a GPU, the model is cast to bfloat16, the optimizer keeps its float32 weights, and the
    step is one CUDA graph. `loss` then has to take batches of one shape and read nothing back.
    """

    def __init__(self, model: nn.Module, loss: Callable[[Tensor], Tensor], lr: float, steps: int) -> None:
        self.device = next(model.parameters()).device
        self._graphed = self.device.type == "cuda" and backend.uses_kernels(self.device)
        self._model = model.to(torch.bfloat16) if self._graphed else model
        self._loss = loss
        params = list(model.train().parameters())
        groups: list[dict[str, Any]] = [
            {"params": [param for param in params if param.ndim > 1], "weight_decay": 0.01},
            {"params": [param for param in params if param.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = optim.AdamW(groups, lr, betas=(0.9, 0.98), eps=1e-6, max_grad_norm=1.0)
        self.optimizer.initialize_state()
        # The schedule works in Python floats on the host, and the step reads their copy on the device.
        self._lr = torch.zeros((), device=self.device)
        for group in self.optimizer.param_groups:
            group["lr"] = self._lr
        self._peak_lr, self._steps = lr, steps
        self._loss_sum = torch.zeros((), device=self.device)
        self._replay: Callable[[Tensor], None] | None = None
        self.steps_taken = self._steps_reported = 0
        self.lr = 0.0

    def step(self, batch: Tensor) -> None:
        """Takes a batch on the host, and returns without waiting for the device."""
        self.lr = self._peak_lr * warmup_then_decay(self.steps_taken, self._steps)
        self._lr.fill_(self.lr)
        if self._graphed:
            self._replay = self._replay or capture(self.run_eagerly, batch.to(self.device), self.state())
            self._replay(batch.pin_memory())
        else:
            self.run_eagerly(batch.to(self.device))
        self.steps_taken += 1

    def mean_loss(self) -> float:
        """Over the steps since the last call. This waits for the device."""
        mean = self._loss_sum.item() / (self.steps_taken - self._steps_reported)
        self._loss_sum.zero_()
        self._steps_reported = self.steps_taken
        return mean

    def state(self) -> list[Tensor]:
        """Every tensor that a step changes."""
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        return [*self._model.parameters(), *self._model.buffers(), *moments, self._loss_sum]

    def finish(self) -> None:
        """Gives the model its float32 weights. No step may follow."""
        for param in self._model.parameters():
            param.data = self.optimizer.master_weight(param)

    def run_eagerly(self, batch: Tensor) -> None:
        """The device's part of a step, on a batch that is already there."""
        loss = self._loss(batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._loss_sum += loss.detach()


def warmup_then_decay(step: int, steps: int) -> float:
    """The share of the peak learning rate: up in a line, then down in a line. No step's is zero."""
    warmup = int(_WARMUP_SHARE * steps)
    return (step + 1) / warmup if step < warmup else (steps - step) / (steps - warmup)
