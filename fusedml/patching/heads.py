"""Hooks on a task model that tell its encoder which positions this call will read.

The task model's class is left alone, because transformers keys much of its behaviour on it.
"""

import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedml.modules.hooks import is_observed, remove_hook
from fusedml.patching.families import FAMILIES
from fusedml.patching.family import Head, Reads
from fusedml.patching.layer import is_requested
from fusedml.patching.padding import DEMAND_KEYWORD, Demand, visible_in

_IGNORED = -100
_LOGITS = ("logits", "prediction_logits")
_SETTINGS = "_fusedml_head"


class HeadSettings(NamedTuple):
    head: Head
    encoder: str  # its name in the base model
    argument_names: tuple[str, ...]
    unpad: bool
    loss_only: bool


def head_of(module: nn.Module) -> Head | None:
    """What the module, or a class that it inherits from, reads of its encoder."""
    for kind in type(module).__mro__:
        family = FAMILIES.get(kind.__module__)
        if family is not None and kind.__name__ in family.heads:
            summary = getattr(module, "sequence_summary", None)
            reads_more = getattr(summary, "summary_type", "first") != "first"
            return Head(Reads.TOGETHER) if reads_more else family.heads[kind.__name__]
    return None


def settings_of(model: nn.Module) -> HeadSettings | None:
    return model.__dict__.get(_SETTINGS)


def attach(model: nn.Module, head: Head, encoder: str, unpad: bool, loss_only: bool) -> None:
    detach(model)
    names = tuple(inspect.signature(type(model).forward).parameters)[1:]
    setattr(model, _SETTINGS, HeadSettings(head, encoder, names, unpad, loss_only))
    model.register_forward_pre_hook(_state_demand, with_kwargs=True)
    if head.reads is not Reads.FIRST:
        model.register_forward_hook(_amend_logits, with_kwargs=True, prepend=True)


def detach(model: nn.Module) -> None:
    if model.__dict__.pop(_SETTINGS, None) is not None:
        remove_hook(model, _state_demand)
        remove_hook(model, _amend_logits)


def obstacle(model: Any, settings: HeadSettings) -> str | None:
    """Why something between the encoder and the result might read any position, if something might."""
    base, picker = model.base_model, settings.head.picker
    if "forward" in model.__dict__ or type(base).__module__ != type(model).__module__:
        return "its forward or its base model has been replaced"
    encoder = getattr(base, settings.encoder)
    if not hasattr(encoder, "standing_demand"):
        return "its encoder is not the fused one"
    if is_observed(base) or is_observed(encoder):
        return "its base model or encoder has a hook, which should see every position"
    if picker is not None:
        module = model.get_submodule(picker)
        if type(module).__module__ != type(model).__module__ or is_observed(module):
            return f"its {picker} has been replaced or has a hook"
    return None


def _by_name(settings: HeadSettings, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(settings.argument_names, args, strict=False)), **kwargs}


def _state_demand(model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    settings = model._fusedml_head
    reads, blocked = settings.head.reads, obstacle(model, settings) is not None
    if (blocked and not settings.unpad) or "forward" in model.__dict__:
        return None
    if reads is Reads.FIRST:
        return args, {**kwargs, DEMAND_KEYWORD: Demand(first=True, zeros=settings.unpad, only=not blocked)}

    given = _by_name(settings, args, kwargs)
    labels: Any = given.get("labels")
    labelled = None if labels is None or reads is Reads.EACH_UNMASKED else labels != _IGNORED
    demand = Demand(settings.head.picker is not None, labelled, settings.unpad)
    if settings.loss_only and not blocked and _needs_only_the_loss(model, settings, given):
        rows, labels = _labelled_rows(labels)
        demand, place = demand._replace(rows=rows, only=True), settings.argument_names.index("labels")
        if place < len(args):
            args = (*args[:place], labels, *args[place + 1 :])
        else:
            kwargs = {**kwargs, "labels": labels}
    elif not settings.unpad:
        return None
    return args, {**kwargs, DEMAND_KEYWORD: demand}


def _needs_only_the_loss(model: Any, settings: HeadSettings, given: dict[str, Any]) -> bool:
    words: Any = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    # BertForPreTraining gives a loss only if it has both kinds of label.
    labels = [given.get(name) for name in ("labels", "next_sentence_label") if name in settings.argument_names]
    return (
        model.training
        and all(each is not None for each in (words, *labels))
        and given["labels"].shape == words.shape[:2]
        and not any(is_requested(name, model.config, given) for name in ("output_hidden_states", "output_attentions"))
    )


def _labelled_rows(labels: Tensor) -> tuple[Tensor, Tensor]:
    """The labelled positions and their labels, shaped as a short batch for the stock head and loss to run on.

    Each row opens with that sequence's first position, unlabelled, since a pooler will look there.
    """
    batch, length = labels.shape
    slots = (labels.flatten() != _IGNORED).nonzero()[:, 0]
    spare = (0, -len(slots) % batch)
    firsts = torch.arange(batch, device=labels.device)[:, None] * length
    rows = torch.cat([firsts, F.pad(slots, spare).view(batch, -1)], dim=1)
    chosen = F.pad(labels.flatten()[slots], spare, value=_IGNORED).view(batch, -1)
    return rows, F.pad(chosen, (1, 0), value=_IGNORED)


def _amend_logits(model: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
    """Drops logits that cover only the labelled positions, and zeroes those of skipped padding."""
    demand = kwargs.get(DEMAND_KEYWORD)
    mask: Any = _by_name(model._fusedml_head, args, kwargs).get("attention_mask")
    if demand is None or (demand.rows is None and mask is None):
        return None
    if isinstance(output, tuple):
        keys: Any = range(len(output))
        key = next(index for index in keys if output[index].ndim > 0)  # the loss, if any, comes first
    else:
        keys = list(output.keys())
        key = next(name for name in _LOGITS if name in keys)
    values = {each: output[each] for each in keys}
    if demand.rows is not None:
        del values[key]
    else:
        logits, real = values[key], mask != 0 if mask.ndim == 2 else visible_in(mask[:, 0, 0])
        values[key] = logits.masked_fill(~real.view(*real.shape, *[1] * (logits.ndim - 2)), 0)
    return tuple(values.values()) if isinstance(output, tuple) else type(output)(**values)
