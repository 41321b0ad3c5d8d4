"""One optimizer step after another, for any model and loss, with no host read between reports."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusedml import backend, optim
from fusedml.training.graph import Captured
from fusedml.training.loss_scale import LossScale
from fusedml.training.ranks import Ranks

_WARMUP_SHARE = 0.1


def uses_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and backend.uses_kernels(device)


class Trainer:
    """AdamW with clipping, warm-up and linear decay. The model is cast to `dtype`, and the optimizer keeps float32.

    `losses` takes one part of a batch, and returns the sum over its labels for each of `terms`. With the kernels on a
    GPU it runs in a CUDA graph, so it has to take inputs of fixed shapes and one dtype, and read nothing back.
    """

    def __init__(
        self,
        model: nn.Module,
        losses: Callable[..., Tensor],
        lr: float,
        steps: int,
        dtype: torch.dtype,
        *,
        terms: int = 1,
        seed: int = 0,
        ranks: Ranks | None = None,
        in_parts: bool = False,
    ) -> None:
        self.device = next(model.parameters()).device
        self._ranks, self._losses, self._seed = ranks or Ranks(self.device), losses, seed
        exact = {name: param.detach() for name, param in model.named_parameters()}
        self._model = model.to(dtype).train()
        self.optimizer = _optimizer_for(model, lr)
        for name, param in model.named_parameters():
            self.optimizer.master_weight(param).copy_(exact[name])
        self._params = [param for group in self.optimizer.param_groups for param in group["params"]]

        # The host works these out as Python floats, and the step reads their copies on the device.
        self._lr, self._term_weights = torch.zeros((), device=self.device), torch.zeros(terms, device=self.device)
        for group in self.optimizer.param_groups:
            group["lr"] = self._lr
        self._peak_lr, self._steps = lr, steps
        self._loss_sum = torch.zeros((), device=self.device)
        self._loss_scale = LossScale(self.device) if dtype == torch.float16 else None
        self._sums = self._make_sums() if in_parts else None
        self.steps_taken = self.steps_reported = 0
        self.lr = 0.0

        stages: list[Any] = [self._accumulate, self._apply_sums] if in_parts else [self.run_eagerly]
        self._graphed = uses_graphs(self.device)
        self._stages = [Captured(stage, self._changing) for stage in stages] if self._graphed else stages

    def step(self, parts: Sequence[Sequence[Tensor]], labels: Sequence[float]) -> None:
        """Takes this process's parts on the host, and returns without waiting for the device.

        `labels` counts each term's over all parts and processes, so that each label weighs the same wherever it is.
        """
        self.lr = self._peak_lr * warmup_then_decay(self.steps_taken, self._steps)
        self._lr.fill_(self.lr)
        for weight, count in zip(self._term_weights, labels, strict=True):
            weight.fill_(1 / max(count, 1))
        self._seed_dropout()
        for inputs in parts:
            self._stages[0](*(inputs if self._graphed else (each.to(self.device) for each in inputs)))
        if self._sums is not None:
            self._ranks.sum_in_place(self._sums)
            self._stages[1]()
        self.steps_taken += 1

    def mean_loss(self) -> float:
        """Over the steps since the last call. This waits for the device."""
        mean = self._loss_sum.item() / (self.steps_taken - self.steps_reported)
        self._loss_sum.zero_()
        self.steps_reported = self.steps_taken
        return mean

    def state(self) -> dict[str, Tensor]:
        """Every tensor that one step leaves to the next, by the name that checkpoints give it."""
        state = {"loss_sum": self._loss_sum}
        for name, param in self._model.named_parameters():
            state[f"model.{name}"] = param.detach()
            state |= {f"optimizer.{name}.{kind}": tensor for kind, tensor in self.optimizer.state[param].items()}
        state |= {f"model.{name}": buffer for name, buffer in self._model.named_buffers()}
        if self._loss_scale is not None:
            state |= {"loss_scale": self._loss_scale.scale, "calm_steps": self._loss_scale.calm_steps}
        return state

    def finish(self) -> None:
        """Gives the model its float32 weights. No step may follow."""
        for param in self._params:
            param.grad, param.data = None, self.optimizer.master_weight(param)

    def run_eagerly(self, *inputs: Tensor) -> None:
        """The device's part of a step whose batch is in one part."""
        loss, scaled = self._loss_of(inputs)
        scaled.backward()
        self._update(loss)
        self.optimizer.zero_grad()

    def _accumulate(self, *inputs: Tensor) -> None:
        assert self._sums is not None
        loss, scaled = self._loss_of(inputs)
        grads = torch.autograd.grad(scaled, self._params, allow_unused=True, materialize_grads=True)
        self._sums[:-1] += torch.cat([grad.flatten() for grad in grads])
        self._sums[-1] += loss

    def _apply_sums(self) -> None:
        assert self._sums is not None
        self._update(self._sums[-1])
        self._sums.zero_()

    def _loss_of(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        loss = self._losses(*inputs).dot(self._term_weights)
        return loss.detach(), loss if self._loss_scale is None else loss * self._loss_scale.scale

    def _update(self, loss: Tensor) -> None:
        if self._loss_scale is None:
            self.optimizer.step()
        else:
            self._loss_scale.step(self.optimizer, [param.grad for param in self._params if param.grad is not None])
        self._loss_sum += loss

    def _make_sums(self) -> Tensor:
        """Every gradient and then the loss, in one float32 vector for the processes to add up."""
        sizes = [param.numel() for param in self._params]
        sums = torch.zeros(sum(sizes) + 1, device=self.device)
        for param, grad in zip(self._params, sums[:-1].split(sizes), strict=True):
            param.grad_dtype = None
            param.grad = grad.view_as(param)
        return sums

    def _changing(self) -> list[Tensor]:
        return [*self.state().values(), *([] if self._sums is None else [self._sums])]

    def _seed_dropout(self) -> None:
        """Afresh at each step, so a resumed run needs no generator's state."""
        on_gpu = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        key = np.random.SeedSequence([self._seed, self.steps_taken, self._ranks.rank], spawn_key=(1,))
        generator.manual_seed(int(key.generate_state(1, np.uint64)[0]))


def _optimizer_for(model: nn.Module, lr: float) -> optim.AdamW:
    groups: list[dict[str, Any]] = [
        {"params": [param for param in model.parameters() if param.ndim > 1], "weight_decay": 0.01},
        {"params": [param for param in model.parameters() if param.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = optim.AdamW(groups, lr, betas=(0.9, 0.98), eps=1e-6, max_grad_norm=1.0)
    optimizer.initialize_state()
    return optimizer


def warmup_then_decay(step: int, steps: int) -> float:
    """The share of the peak learning rate: up in a line, then down in a line. No step's is zero."""
    warmup = int(_WARMUP_SHARE * steps)
    return (step + 1) / warmup if step < warmup else (steps - step) / (steps - warmup)
