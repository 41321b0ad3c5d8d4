"""GPT-2's sizes and options, under transformers' names."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from fusedml.models.config import GELU_FORMS, PRESETS, Config


@dataclass
class GPT2Config(Config):
    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    resid_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02
    bos_token_id: int | None = 50256
    eos_token_id: int | None = 50256
    pad_token_id: int | None = None
    tie_word_embeddings: bool = True
    other: dict[str, Any] = field(default_factory=dict, repr=False)

    FIXED: ClassVar[dict[str, Any]] = {
        "model_type": "gpt2",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }

    def __post_init__(self) -> None:
        self._check_fields(width="n_embd", heads="n_head", activation="activation_function")

    @property
    def gelu_approximation(self) -> str:
        return GELU_FORMS[self.activation_function]

    @property
    def hidden_size(self) -> int:
        return self.n_embd

    @property
    def num_hidden_layers(self) -> int:
        return self.n_layer

    @property
    def num_attention_heads(self) -> int:
        return self.n_head

    @property
    def max_position_embeddings(self) -> int:
        return self.n_positions

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "GPT2Config":
        layers, width = PRESETS[name]
        sizes: dict[str, Any] = {"n_layer": layers, "n_embd": width, "n_head": width // 64}
        return cls(**sizes | changes)
