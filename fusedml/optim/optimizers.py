"""torch's optimizers on the one fused step. Each says only which rule it follows, and what torch calls its state."""

from typing import Any

import torch

from fusedml.optim.fused_step import FusedStep
from fusedml.optim.state import Rule


def _adam(group: dict[str, Any]) -> Rule:
    moments = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"])]
    return Rule("adamw" if group["decoupled_weight_decay"] else "adam", moments, [*group["betas"], group["eps"]])


class Adam(FusedStep, torch.optim.Adam):
    """`torch.optim.Adam`, fused."""

    _rule_of = staticmethod(_adam)


class AdamW(FusedStep, torch.optim.AdamW):
    """`torch.optim.AdamW`, fused."""

    _rule_of = staticmethod(_adam)


class SGD(FusedStep, torch.optim.SGD):
    """`torch.optim.SGD`, fused."""

    @staticmethod
    def _rule_of(group: dict[str, Any]) -> Rule:
        moments = ["momentum_buffer"] * (group["momentum"] != 0)
        return Rule("nesterov" if group["nesterov"] else "sgd", moments, [group["momentum"], group["dampening"]])


class Adagrad(FusedStep, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, fused."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.state.clear()  # torch has made it already, in each parameter's own dtype

    def share_memory(self) -> None:
        self.initialize_state()
        for state in self.state.values():
            state["sum"].share_memory_()

    @staticmethod
    def _rule_of(group: dict[str, Any]) -> Rule:
        return Rule("adagrad", ["sum"], [group["lr_decay"], group["eps"]], group["initial_accumulator_value"])


class RMSprop(FusedStep, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, fused."""

    @staticmethod
    def _rule_of(group: dict[str, Any]) -> Rule:
        moments = [
            "square_avg",
            *["grad_avg"] * bool(group["centered"]),
            *["momentum_buffer"] * (group["momentum"] > 0),
        ]
        name = "centered_rmsprop" if group["centered"] else "rmsprop"
        return Rule(name, moments, [group["alpha"], group["eps"], group["momentum"]])
