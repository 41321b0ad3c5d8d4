"""Loading and saving, for the models that have transformers' folders."""

import warnings
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from fusedml.models import folder
from fusedml.models.config import Config
from fusedml.modules.blocks import TransposedLinear

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Pretrained(nn.Module):
    _CONFIG: type[Config]
    _BASE: str  # the prefix of the keys that a checkpoint with no head has without it
    # The parts that a checkpoint made for something else would lack.
    _ADDED_FOR_A_TASK: tuple[str, ...] = ()
    _ADDED_FOR_PRETRAINING: tuple[str, ...] = ()

    def __init__(self, config: Any) -> None:
        super().__init__()
        # A transformers config is welcome too.
        self.config: Any = config if isinstance(config, self._CONFIG) else self._CONFIG.from_dict(config.to_dict())

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @classmethod
    def from_pretrained(cls, source: folder.Source, *, dtype: torch.dtype | str | None = None, **changes: Any) -> Self:
        """Loads a folder or a hub model, in eval mode and by default in the dtype that it was saved in.

        `changes` overrule fields of its config. Other heads' weights are passed over. A task's head that is missing
        starts from random weights, with a warning, and any other missing weight is an error.
        """
        model, fresh = cls._load(source, dtype, changes, cls._ADDED_FOR_A_TASK, resizing=False)
        if fresh:
            warnings.warn(f"{source} has no {', '.join(fresh)}, so that is random and needs training", stacklevel=2)
        return model

    @classmethod
    def with_new_head(cls, source: folder.Source, dtype: torch.dtype, **changes: Any) -> tuple[Self, list[str]]:
        """For training on. Also returns the parts of the head that were missing or of another size, and are random."""
        return cls._load(source, dtype, changes, cls._ADDED_FOR_A_TASK + cls._ADDED_FOR_PRETRAINING, resizing=True)

    @classmethod
    def _load(
        cls, source: folder.Source, dtype: Any, changes: dict[str, Any], optional: tuple[str, ...], resizing: bool
    ) -> tuple[Self, list[str]]:
        kind: Any = None if dtype == "auto" else getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
        if not (kind is None or (isinstance(kind, torch.dtype) and kind.is_floating_point)):
            raise ValueError(f"dtype must be a floating-point dtype or its name, not {dtype!r}")
        config = cls._CONFIG.from_pretrained(source).changed(**changes)
        weights = {cls._plain_key(key): tensor for key, tensor in folder.read_weights(source).items()}
        with torch.device("meta"):
            model = cls._to_hold(config, weights)

        aliases: dict[nn.Parameter, list[str]] = {}
        for name, param in model.named_parameters(remove_duplicate=False):
            aliases.setdefault(param, []).append(name)
        state: dict[str, Tensor] = {}
        fresh = set()
        for param, names in aliases.items():
            stored = [weights[key] for key in map(cls._plain_key, names) if key in weights]
            part = next((part for part in optional if names[0].startswith(f"{part}.")), None)
            if part and (not stored or (resizing and stored[0].shape != param.shape)):
                fresh.add(part)
                stored = [_fresh_value(names[0], param.shape, config)]
            if not stored:
                raise ValueError(f"{source} has no weight {names[0]}, so it does not hold a whole {cls.__name__}")
            _check_stored(stored, names, param.shape, source)
            kind = kind or stored[0].dtype
            # One Parameter under all its names keeps tied weights tied. The copy frees it from the mapped file.
            state |= dict.fromkeys(names, nn.Parameter(stored[0].to(kind, copy=True)))
        model.load_state_dict(state, assign=True)
        return model.eval(), sorted(fresh)

    def save_pretrained(self, path: folder.Source) -> None:
        """Writes config.json and model.safetensors, which transformers loads too."""
        config = self.config.to_dict()
        config.pop("torch_dtype", None)
        config |= {"architectures": [type(self).__name__], "dtype": str(self.dtype).removeprefix("torch.")}
        weights = self.state_dict()
        with torch.device("meta"):
            expected = self._to_hold(
                self.config, {self._plain_key(key): value for key, value in weights.items()}
            ).state_dict()
        if missing := [
            key for key, value in expected.items() if key not in weights or weights[key].shape != value.shape
        ]:
            raise ValueError(
                f"{missing[0]} is missing or resized, so the folder would not load: merge adapters and pruning first"
            )
        # A tied weight is stored once, under the first of its names.
        distinct = {(tensor.data_ptr(), tensor.shape): key for key, tensor in reversed(weights.items())}
        folder.write_model(Path(path), config, {key: weights[key] for key in distinct.values()})

    @classmethod
    def _to_hold(cls, config: Any, weights: dict[str, Tensor]) -> Self:
        return cls(config)

    def _wants_hidden_states(self, output_hidden_states: bool | None, output_attentions: bool | None) -> bool:
        if output_attentions:
            raise ValueError("output_attentions: flash attention never holds the weights; use transformers' model")
        return self.config.output_hidden_states if output_hidden_states is None else bool(output_hidden_states)

    def _initialize(self, part: nn.Module) -> None:
        for module in part.modules():
            if isinstance(module, (nn.Linear, TransposedLinear, nn.Embedding)):
                nn.init.normal_(module.weight, std=self.config.initializer_range)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
            elif isinstance(module, nn.Embedding) and module.padding_idx is not None:
                nn.init.zeros_(module.weight[module.padding_idx])

    @classmethod
    def _plain_key(cls, key: str) -> str:
        for old, new in _OLD_NAMES.items():
            key = key.replace(old, new)
        return key.removeprefix(f"{cls._BASE}.")


def _fresh_value(name: str, shape: torch.Size, config: Any) -> Tensor:
    if len(shape) > 1:
        return config.initializer_range * torch.randn(shape)
    return torch.ones(shape) if name.endswith("LayerNorm.weight") else torch.zeros(shape)


def _check_stored(stored: list[Tensor], names: list[str], shape: torch.Size, source: folder.Source) -> None:
    if stored[0].shape != shape:
        raise ValueError(f"{source} has {names[0]} as {list(stored[0].shape)}, but its config implies {list(shape)}")
    if not all(torch.equal(stored[0], other) for other in stored[1:]):
        raise ValueError(f"{source} has different values for {' and '.join(names)}: pass tie_word_embeddings=False")
