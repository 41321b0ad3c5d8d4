"""BERT's sizes and options, under transformers' names."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from fusedml.models import folder

# Layers and width, from Turc et al. 2019. Heads are 64 wide, and the feed-forward block is 4 times the width.
PRESETS = {"tiny": (2, 128), "mini": (4, 256), "small": (4, 512), "medium": (8, 512), "base": (12, 768)}

_GELU_FORMS = {"gelu": "none", "gelu_new": "tanh", "gelu_fast": "tanh", "gelu_pytorch_tanh": "tanh"}
# Settings of transformers' BERT that change its answers, and the one value of each that is implemented here.
_FIXED = {
    "model_type": "bert",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
}


@dataclass
class BertConfig:
    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    output_hidden_states: bool = False
    # Whatever else a loaded config.json held, to be written back on saving.
    other: dict[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self) if each.type is int):
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise ValueError(f"{name} must be a positive integer, not {size!r}")
        for name in (each.name for each in fields(self) if each.type is float):
            if not isinstance(value := getattr(self, name), (int, float)) or not 0 <= value <= 1:
                raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
        if self.pad_token_id is not None and self.pad_token_id not in range(self.vocab_size):
            raise ValueError(f"pad_token_id {self.pad_token_id!r} is not in a vocabulary of {self.vocab_size}")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"hidden_size {self.hidden_size} is not a multiple of num_attention_heads {self.num_attention_heads}"
            )
        if self.hidden_act not in list(_GELU_FORMS):
            raise ValueError(f"hidden_act must be one of {', '.join(_GELU_FORMS)}, not {self.hidden_act!r}")

    @property
    def gelu_approximation(self) -> str:
        return _GELU_FORMS[self.hidden_act]

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "BertConfig":
        if name not in PRESETS:
            raise ValueError(f"preset must be one of {', '.join(PRESETS)}, not {name!r}")
        layers, width = PRESETS[name]
        sizes: dict[str, Any] = {
            "num_hidden_layers": layers,
            "hidden_size": width,
            "num_attention_heads": width // 64,
            "intermediate_size": 4 * width,
        }
        return cls(**sizes | changes)

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> "BertConfig":
        for name, value in _FIXED.items():
            if settings.get(name, value) not in (value, None):
                raise ValueError(f"{name} is {settings[name]!r}, and fusedml's BERT has only {value!r}")
        known = {each.name for each in fields(cls)} - {"other"}
        other = {name: value for name, value in settings.items() if name not in known}
        return cls(**{name: settings[name] for name in known & settings.keys()}, other=other)

    @classmethod
    def from_pretrained(cls, source: folder.Source) -> "BertConfig":
        return cls.from_dict(folder.read_config(source))

    def to_dict(self) -> dict[str, Any]:
        settings = asdict(self)
        return {**settings.pop("other"), **settings, "model_type": "bert"}
