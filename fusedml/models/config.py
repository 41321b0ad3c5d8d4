"""What the configs of transformers' models share here: checks, and the way to and from config.json."""

from dataclasses import asdict, fields, replace
from typing import Any, ClassVar, Self

from fusedml.models import folder

# Layers and width, from Turc et al. 2019. Heads are 64 wide, and the feed-forward block is 4 times the width.
PRESETS = {"tiny": (2, 128), "mini": (4, 256), "small": (4, 512), "medium": (8, 512), "base": (12, 768)}
GELU_FORMS = {"gelu": "none", "gelu_new": "tanh", "gelu_fast": "tanh", "gelu_pytorch_tanh": "tanh"}


class Config:
    """For a dataclass whose field `other` keeps whatever else a loaded config.json held, to be written back."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    # Settings of transformers' model that change its answers, and the one value of each that is implemented here.
    FIXED: ClassVar[dict[str, Any]]

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        for name, value in cls.FIXED.items():
            if settings.get(name, value) not in (value, None):
                raise ValueError(f"{name} is {settings[name]!r}, and fusedml's {cls.__name__} has only {value!r}")
        known = {each.name for each in fields(cls)} - {"other"}
        other = {name: value for name, value in settings.items() if name not in known}
        return cls(**{name: settings[name] for name in known & settings.keys()} | {"other": other})

    @classmethod
    def from_pretrained(cls, source: folder.Source) -> Self:
        return cls.from_dict(folder.read_config(source))

    def to_dict(self) -> dict[str, Any]:
        settings = asdict(self)
        return {**settings.pop("other"), **settings, "model_type": self.FIXED["model_type"]}

    def changed(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def _check_fields(self, width: str, heads: str, activation: str) -> None:
        for name in (each.name for each in fields(self) if each.type is int):
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise ValueError(f"{name} must be a positive integer, not {size!r}")
        for name in (each.name for each in fields(self) if each.type is float):
            if not isinstance(value := getattr(self, name), (int, float)) or not 0 <= value <= 1:
                raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
        if getattr(self, width) % getattr(self, heads):
            raise ValueError(f"{width} {getattr(self, width)} is not a multiple of {heads} {getattr(self, heads)}")
        if getattr(self, activation) not in list(GELU_FORMS):
            raise ValueError(f"{activation} must be one of {', '.join(GELU_FORMS)}, not {getattr(self, activation)!r}")
