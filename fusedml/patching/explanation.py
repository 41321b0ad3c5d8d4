"""explain()."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from fusedml import backend, modules
from fusedml.modules import blocks
from fusedml.modules.batch_norm import fused_activation
from fusedml.modules.hooks import is_plain, is_plain_linear
from fusedml.modules.recurrent import prefers_torch_layer
from fusedml.modules.transformer import keeps_blocks
from fusedml.patching import heads, layer, padding, resnets
from fusedml.patching.apply import DROP_INS, TextEncoder, replacement_for, text_encoders
from fusedml.patching.families import FAMILIES
from fusedml.patching.family import Family, Reads

_FUSED, _LEFT = "Fused", "Left as it is"
_WHOLE_LAYER = "projections, attention, bias + activation, dropout + residual + norm"
_ON_LIBRARIES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TORCH_LAYERS = (modules.TransformerEncoderLayer, modules.TransformerDecoderLayer)
_NAMES_SHOWN = 3


class Explanation(str):
    """Text that also reads well at the prompt."""

    def __repr__(self) -> str:
        return str(self)


def explain(model: nn.Module) -> str:
    """What in this model is fused as it stands now, what is not, and why."""
    findings: dict[str, dict[str, list[str]]] = {_FUSED: defaultdict(list), _LEFT: defaultdict(list)}
    for section, path, module, account in _walk(model, ""):
        findings[section][f"{type(module).__name__}: {account}"].append(path or "(the model)")

    lines = [f"{type(model).__name__}, {_backend_of(model)}"]
    for section, accounts in findings.items():
        lines += [f"{section}:"] if accounts else []
        for account, paths in accounts.items():
            lines += [f"  {len(paths)} x {account}", f"      {_abridged(paths)}"]
    if notes := [f"  {text.path or '(the model)'}: {_padding_of(text)}" for text in text_encoders(model)]:
        lines += ["Padding:", *notes]
    if any(_family_of(module) for module in model.modules()):
        lines.append("transformers' own layer runs in calls that request attentions or use a decoder's cache.")
    if findings[_FUSED] and any(param.is_cuda for param in model.parameters()):
        lines.append("Small inputs in inference run torch's operations, which take the host less time to launch.")
    return Explanation("\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in lines))


def _backend_of(model: nn.Module) -> str:
    weight = next(model.parameters(), None)
    if weight is None:
        return "with no parameters"
    reason = backend.reason_for_reference(weight)
    return f"on {weight.device} with " + ("Triton kernels" if reason is None else f"plain PyTorch ({reason})")


def _family_of(module: nn.Module) -> Family | None:
    """Its family, if the module is a fused layer of transformers'."""
    family = getattr(type(module), "family", None)
    return family if isinstance(family, Family) and not hasattr(module, "standing_demand") else None


def _walk(module: Any, path: str) -> Iterator[tuple[str, str, nn.Module, str]]:
    kind = type(module)
    if "forward" in module.__dict__ and _could_be_fused(kind):
        yield _LEFT, path, module, "its forward has been replaced on the instance"
    elif (family := _family_of(module)) is not None:
        parts = layer.parts_of(module, family)
        if reason := layer.stock_path_reason(parts, family, None, {}):
            yield _LEFT, path, module, f"runs transformers' own code, because {reason}"
        else:
            names = [name for name in family.leaves if parts[name] is not None]
            called = [name for name in names if _is_called(parts[name], name == family.feed_forward.activation)]
            yield _FUSED, path, module, _whole_layer(called)
        return
    elif kind in _TORCH_LAYERS and _has_plain_attention(module) and keeps_blocks(module, kind.__mro__[1]):
        called = [name for name, child in module.named_children() if name != "activation" and _is_called(child, False)]
        yield _FUSED, path, module, _whole_layer(called + ["activation"] * _is_called(module.activation, True))
        return
    elif kind in _TORCH_LAYERS:
        yield (
            _LEFT,
            path,
            module,
            "runs torch's own code on its children, as its attention or a block is hooked or replaced",
        )
    elif kind is modules.MultiheadAttention:
        yield _FUSED, path, module, "flash attention, in calls with need_weights=False"
        return
    elif "layout_of" in vars(kind):
        section, account = _block_account(module)
        yield section, path, module, account
    elif isinstance(module, nn.SyncBatchNorm):
        yield _LEFT, path, module, "its statistics come from every process, which the kernels do not do"
    elif kind in (modules.LSTM, modules.GRU, modules.RNN):
        if prefers_torch_layer(module):
            yield _LEFT, path, module, "a projection from so many units is left to torch"
        else:
            yield _FUSED, path, module, "one kernel for each layer's steps and directions"
    elif kind in (*DROP_INS.values(), modules.CRF, modules.AddLayerNorm, modules.BatchNormAct2d):
        yield _FUSED, path, module, "on the kernels" if hasattr(module, "running_mean") else "one kernel"
    elif replacement_for(module) is not None:
        yield _LEFT, path, module, "not patched yet"
        if resnets.key_of(kind) not in resnets.BLOCKS and not (
            kind.__module__ in FAMILIES and hasattr(module, "layer")
        ):
            return
    elif _could_be_fused(kind) and not hasattr(module, "standing_demand"):
        yield _LEFT, path, module, "a subclass, which may compute something else"
    elif kind.__module__.startswith("fusedml.models."):
        yield _FUSED, path, module, "built on the kernels"
        return
    elif next(module.parameters(recurse=False), None) is not None and next(module.children(), None) is None:
        on_library = isinstance(module, _ON_LIBRARIES)
        yield _LEFT, path, module, "fuses with nothing, so the vendor's library runs it" if on_library else "no kernel"
    for name, child in module.named_children():
        yield from _walk(child, f"{path}.{name}" if path else name)


def _could_be_fused(kind: type) -> bool:
    return any(
        each in DROP_INS
        or resnets.key_of(each) in resnets.BLOCKS
        or (each.__module__ in FAMILIES and each.__name__ == FAMILIES[each.__module__].layer)
        for each in kind.__mro__
    )


def _block_account(block: Any) -> tuple[str, str]:
    if (layout := block.layout_of()) is None:
        return _LEFT, "runs its own code on its children, as one of them is hooked or replaced"
    units = [unit for unit in layout.units if not is_plain(unit.activation, nn.Identity)]
    fused = sum(not resnets.in_between(unit) and bool(fused_activation(unit.norm, unit.activation)) for unit in units)
    account = "norm + residual + activation" if layout.has_shortcut else "norm + activation" if units else "its norm"
    if fused == len(units):
        return _FUSED, account
    reason = "a norm or activation is hooked or of another kind, or a module stands between them"
    return (_FUSED, f"{account} for {fused} of {len(units)} norms; elsewhere {reason}") if fused else (_LEFT, reason)


def _has_plain_attention(torch_layer: nn.Module) -> bool:
    attentions = [child for name, child in torch_layer.named_children() if name.endswith("_attn")]
    return all(is_plain(attention, modules.MultiheadAttention) for attention in attentions)


def _is_called(part: Any, is_activation: bool) -> bool:
    if is_activation:
        return blocks.activation_kind(part) is None
    plain_kinds = nn.LayerNorm, modules.LayerNorm, nn.Dropout, modules.MultiheadAttention
    return not (is_plain_linear(part) or is_plain(part, *plain_kinds))


def _whole_layer(called: list[str]) -> str:
    return _WHOLE_LAYER + (f"; calls {', '.join(called)}, being hooked, wrapped or unknown" if called else "")


def _padding_of(text: TextEncoder) -> str:
    encoder = text.encoder
    if not hasattr(encoder, "standing_demand"):
        return "computed, as the model is not patched"
    settings = None if text.task is None else heads.settings_of(text.task)
    bypass = "calls of its forward() that bypass hooks, as PEFT's do"
    if encoder.standing_demand is not None:
        return "skipped, and returned as zeros"
    if settings is None:
        if text.is_decoder or (text.head is not None and text.head.reads is Reads.TOGETHER):
            return "computed, because the results depend on it"
        return "computed, because it may be read; unpad=True skips it"
    if settings.unpad:
        return f"skipped, and returned as zeros, except in {bypass}"
    if reason := heads.obstacle(text.task, settings) or padding.obstacle(encoder.layer, encoder.family, None, {}):
        return f"computed, because {reason}"
    when = (
        "while training with labels, and the head runs on those alone" if settings.loss_only else "as nothing reads it"
    )
    return f"skipped {when}; computed with hidden states, under torch.compile, and in {bypass}"


def _abridged(paths: list[str]) -> str:
    """Paths that differ only in their numbers are shown once."""
    patterns = defaultdict(list)
    for path in paths:
        patterns[re.sub(r"(?<![^.])\d+(?![^.])", "*", path)].append(path)
    names = [pattern if len(members) > 1 else members[0] for pattern, members in patterns.items()]
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
