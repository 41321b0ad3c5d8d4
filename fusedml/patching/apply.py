"""patch() and unpatch()."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn

from fusedml import modules
from fusedml.modules.swap import swap_class
from fusedml.patching import heads, resnets
from fusedml.patching.classes import fused_block, fused_class
from fusedml.patching.families import FAMILIES
from fusedml.patching.family import Head, Reads
from fusedml.patching.padding import Demand

Model = TypeVar("Model", bound=nn.Module)

DROP_INS: dict[type[nn.Module], type[nn.Module]] = {
    nn.LayerNorm: modules.LayerNorm,
    nn.BatchNorm1d: modules.BatchNorm1d,
    nn.BatchNorm2d: modules.BatchNorm2d,
    nn.BatchNorm3d: modules.BatchNorm3d,
    nn.LSTM: modules.LSTM,
    nn.GRU: modules.GRU,
    nn.RNN: modules.RNN,
    nn.MultiheadAttention: modules.MultiheadAttention,
    nn.TransformerEncoderLayer: modules.TransformerEncoderLayer,
    nn.TransformerDecoderLayer: modules.TransformerDecoderLayer,
    nn.CrossEntropyLoss: modules.CrossEntropyLoss,
}
# Marks what patch() swapped, so that unpatch() leaves alone the modules that were ours to begin with.
_SWAPPED = "_fusedml_swapped"


class TextEncoder(NamedTuple):
    """One of transformers' base models that takes padded text, and the task model around it."""

    path: str  # of the task model if there is one, or else of the base model
    base: Any
    encoder_name: str
    task: nn.Module | None
    head: Head | None

    @property
    def encoder(self) -> Any:
        return getattr(self.base, self.encoder_name)

    @property
    def is_decoder(self) -> bool:
        return getattr(self.base.config, "is_decoder", False)

    @property
    def hooks_task(self) -> bool:
        """A subclass's forward may read other positions, and may not pass on an extra keyword."""
        return self.head is not None and type(self.task).__module__ in FAMILIES and not self.is_decoder


def patch(model: Model, *, unpad: bool = False, loss_only: bool = False) -> Model:
    """Makes this one model run the fused kernels, in place, and returns it. `fusedml.explain` says what changed.

    By default every value that it returns is the stock model's. Its parameters and keys stay the same.

    `unpad=True` always skips padded positions, and returns zeros there. A head or a batch whose loss or pooled output
    would change is refused. `loss_only=True` runs a masked-LM head on the labelled positions alone while training,
    and then returns no logits.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    encoders = list(text_encoders(model))
    _check_options(model, encoders, unpad, loss_only)
    unpatch(model)
    for module in model.modules():
        if (kind := replacement_for(module)) is not None:
            swap_class(module, kind)
            setattr(module, _SWAPPED, True)
    for text in encoders:
        _hook_task(text, unpad, loss_only)
        if unpad:
            text.encoder.standing_demand = _standing_demand([each for each in encoders if each.encoder is text.encoder])
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, in place, and returns the model."""
    for module in model.modules():
        heads.detach(module)
        if is_swapped(module):
            del module.__dict__[_SWAPPED]
            module.__dict__.pop("standing_demand", None)
            swap_class(module, type(module).__bases__[-1])
    return model


def is_swapped(module: nn.Module) -> bool:
    # Something else, such as a parametrization, may since have put its own subclass on top.
    return _SWAPPED in module.__dict__ and type(module).__module__.startswith("fusedml.")


def replacement_for(module: nn.Module) -> type[nn.Module] | None:
    """Exact classes only: a subclass may compute something else."""
    kind = type(module)
    if "forward" in module.__dict__:  # which would go on being called, whatever the class
        return None
    family = FAMILIES.get(kind.__module__)
    if family is not None and kind.__name__ in (family.layer, family.encoder):
        return fused_class(family, kind.__name__)
    if (key := resnets.key_of(kind)) in resnets.BLOCKS:
        return fused_block(*key)
    return DROP_INS.get(kind)


def text_encoders(model: nn.Module) -> Iterator[TextEncoder]:
    named = dict(model.named_modules(remove_duplicate=False))  # heads may share an encoder
    for path, module in named.items():
        if not hasattr(module, "layer") or not _is_text_encoder(module) or not path:
            continue
        base_path, _, name = path.rpartition(".")
        if not hasattr(named[base_path], "config"):
            continue
        task_path = base_path.rpartition(".")[0]
        head = heads.head_of(named[task_path]) if base_path else None
        task = None if head is None else named[task_path]
        yield TextEncoder(base_path if task is None else task_path, named[base_path], name, task, head)


def _is_text_encoder(module: nn.Module) -> bool:
    kind = type(module).__mro__[1] if is_swapped(module) else type(module)
    family = FAMILIES.get(kind.__module__)
    return family is not None and kind.__name__ == family.encoder and "forward" not in module.__dict__


def _check_options(model: nn.Module, encoders: list[TextEncoder], unpad: bool, loss_only: bool) -> None:
    if loss_only and not any(text.hooks_task and text.head and text.head.reads is Reads.MASKED_LM for text in encoders):
        raise ValueError(f"loss_only=True needs one of transformers' own masked-LM classes, not {type(model).__name__}")
    if not unpad:
        return
    # An image model has no padding, so there the promise holds as it is.
    if not any(type(module).__module__ in FAMILIES for module in model.modules()):
        raise ValueError(
            f"unpad=True needs one of transformers' BERT-like encoders, and {type(model).__name__} has none"
        )
    for text in encoders:
        if text.is_decoder:
            raise ValueError("unpad=True is for encoders, and this model is a decoder")
        if text.head is not None and text.head.reads is Reads.TOGETHER:
            raise ValueError(
                f"unpad=True would change the results of {type(text.task).__name__}, which reads {Reads.TOGETHER.value}"
            )
        if text.head is not None and text.head.reads is not Reads.FIRST and not text.hooks_task:
            raise ValueError(
                f"unpad=True cannot check the labels of {type(text.task).__name__}, which is a subclass; "
                "if its loss leaves out padding, patch its base model"
            )


def _hook_task(text: TextEncoder, unpad: bool, loss_only: bool) -> None:
    if text.task is None or text.head is None or not text.hooks_task:
        return
    loss_only = loss_only and text.head.reads is Reads.MASKED_LM
    if unpad or loss_only or text.head.reads is Reads.FIRST:
        heads.attach(text.task, text.head, text.encoder_name, unpad, loss_only)


def _standing_demand(users: list[TextEncoder]) -> Demand | None:
    """What unpad=True means for a call that passes no hook. Labels cannot be checked then, so those heads get none."""
    reads = {text.head.reads for text in users if text.head is not None}
    if reads - {Reads.FIRST}:
        return None
    return Demand(first=bool(reads) or getattr(users[0].base, "pooler", None) is not None, zeros=True)
