"""BERT's sizes and options, under transformers' names."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from fusedml.models.config import GELU_FORMS, PRESETS, Config

_PROBLEM_TYPES = (None, "regression", "single_label_classification", "multi_label_classification")


@dataclass
class BertConfig(Config):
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
    other: dict[str, Any] = field(default_factory=dict, repr=False)
    # For task heads. Give the labels' names, or else just their number.
    id2label: dict[int, str] | None = None
    num_labels: int | None = None
    problem_type: str | None = None
    classifier_dropout: float | None = None

    FIXED: ClassVar[dict[str, Any]] = {
        "model_type": "bert",
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
    }

    def __post_init__(self) -> None:
        self._check_fields(width="hidden_size", heads="num_attention_heads", activation="hidden_act")
        if self.pad_token_id is not None and self.pad_token_id not in range(self.vocab_size):
            raise ValueError(f"pad_token_id {self.pad_token_id!r} is not in a vocabulary of {self.vocab_size}")
        if self.problem_type not in _PROBLEM_TYPES:
            raise ValueError(f"problem_type must be one of {_PROBLEM_TYPES}, not {self.problem_type!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """As in transformers, whichever of the labels' names and their number is set last holds."""
        if name == "id2label" and value is not None:
            value = _in_order(value)
            super().__setattr__("num_labels", len(value))
        elif name == "num_labels":
            value = (2 if self.id2label is None else len(self.id2label)) if value is None else value
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"num_labels must be a positive integer, not {value!r}")
            if value != len(self.id2label or ()):
                self.id2label = None
        super().__setattr__(name, value)

    @property
    def label_names(self) -> list[str]:
        if self.id2label is not None:
            return list(self.id2label.values())
        return [f"LABEL_{index}" for index in range(self.num_labels or 0)]

    @property
    def label2id(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.label_names)}

    def changed(self, label2id: dict[str, int] | None = None, **changes: Any) -> "BertConfig":
        """A copy, in which new labels take the place of the old ones."""
        if label2id is not None:
            changes.setdefault("id2label", {index: name for name, index in label2id.items()})
        if "id2label" in changes:
            changes.setdefault("num_labels", None)
        return super().changed(**changes)

    @property
    def gelu_approximation(self) -> str:
        return GELU_FORMS[self.hidden_act]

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

    def to_dict(self) -> dict[str, Any]:
        settings = super().to_dict()
        del settings["num_labels"]  # transformers counts the names
        return settings | {"id2label": dict(enumerate(self.label_names)), "label2id": self.label2id}


def _in_order(id2label: dict[Any, str]) -> dict[int, str]:
    names = {str(index): name for index, name in id2label.items()}  # JSON's keys are strings
    if names.keys() != set(map(str, range(len(names)))):
        raise ValueError("id2label must name each label from 0 on")
    return {index: names[str(index)] for index in range(len(names))}
