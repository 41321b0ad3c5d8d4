"""What models return: transformers' fields, reached by name, by key or by position."""

from typing import Any, ClassVar, Self


class Output(dict):
    """A dict of the fields that are not None.

    It keeps dict's constructor, because wrappers such as DataParallel and accelerate rebuild an output through it.
    """

    fields: ClassVar[tuple[str, ...]]

    @classmethod
    def of(cls, *values: Any) -> Self:
        return cls((name, value) for name, value in zip(cls.fields, values, strict=False) if value is not None)

    def __getattr__(self, name: str) -> Any:
        if name not in self.fields:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}")
        return self.get(name)

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def given(self, return_dict: bool | None) -> Any:
        return self.to_tuple() if return_dict is False else self

    def to_tuple(self) -> tuple:
        return tuple(self.values())


class EncoderOutput(Output):
    fields = "last_hidden_state", "pooler_output", "hidden_states", "attentions"


class HeadOutput(Output):
    fields = "loss", "logits", "hidden_states", "attentions"


class PreTrainingOutput(Output):
    fields = "loss", "prediction_logits", "seq_relationship_logits", "hidden_states", "attentions"


class SpanOutput(Output):
    fields = "loss", "start_logits", "end_logits", "hidden_states", "attentions"


class CausalOutput(Output):
    fields = "loss", "logits", "past_key_values"
