"""What models return: transformers' fields, reached by name, by key or by position."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


class Output(dict):
    """A dict of the fields that are not None. torch's wrappers, such as DDP, look inside dicts."""

    def __post_init__(self) -> None:
        self.update({name: value for name, value in vars(self).items() if value is not None})

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple:
        return tuple(self.values())


@dataclass(eq=False)
class EncoderOutput(Output):
    last_hidden_state: Tensor
    pooler_output: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: None = None


@dataclass(eq=False)
class HeadOutput(Output):
    loss: Tensor | None = None
    logits: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: None = None
