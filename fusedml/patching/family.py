"""What has to be known about a family of transformers' models in order to fuse it: only names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple


class AttentionNames(NamedTuple):
    """Paths from the layer."""

    core: str  # the module that holds the projections, the config and the two attributes named last
    projections: tuple[str, str, str]
    output: str
    dropout: str | None
    norm: str
    head_size: str = "attention_head_size"
    weights_dropout: str = "dropout"  # a module or a number


class FeedForwardNames(NamedTuple):
    up: str
    activation: str
    down: str
    dropout: str
    norm: str


class Reads(Enum):
    """Which of the encoder's positions a task head's results depend on."""

    FIRST = "the first token"
    EACH = "each token on its own"
    EACH_UNMASKED = "each token on its own, and its loss leaves out padding"
    MASKED_LM = "each token on its own, to predict it"
    TOGETHER = "all positions together, padding included"


class Head(NamedTuple):
    reads: Reads
    # The module that picks the first token out of the whole sequence, if the head's own forward does not.
    picker: str | None = None


@dataclass(frozen=True)
class Family:
    model_type: str
    layer: str  # class names
    encoder: str | None  # None if the base model loops over the layers itself
    attention: AttentionNames
    feed_forward: FeedForwardNames
    cross_attention: AttentionNames | None = None
    norm_first: bool = False
    heads: Mapping[str, Head] = field(default_factory=dict)

    # Worked out once, since the layer looks its parts up at every call.
    module: str = field(init=False)
    steps: tuple[tuple[str, str, str], ...] = field(init=False)  # path, parent's path, name; parents first
    containers: tuple[str, ...] = field(init=False)  # which a fused layer never calls
    leaves: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        attentions = [each for each in (self.attention, self.cross_attention) if each is not None]
        named = [path for each in attentions for path in (*each.projections, each.output, each.dropout, each.norm)]
        leaves = sorted({path for path in (*named, *self.feed_forward) if path is not None})
        containers = sorted({path[:end] for path in leaves for end, letter in enumerate(path) if letter == "."})
        derived = {
            "module": f"transformers.models.{self.model_type}.modeling_{self.model_type}",
            "steps": tuple((path, *path.rpartition(".")[::2]) for path in (*containers, *leaves)),
            "containers": tuple(containers),
            "leaves": tuple(leaves),
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)
