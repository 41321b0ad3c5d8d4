"""The forward of a fused transformers layer, for every family."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedml.modules import attending, blocks
from fusedml.modules.blocks import Sublayer
from fusedml.modules.hooks import is_observed
from fusedml.modules.packing import Packing, Sequences
from fusedml.patching.family import AttentionNames, Family

Parts = dict[str, Any]

# The stock encoder passes unknown keywords on to its layers, and through gradient checkpointing too.
LAYOUT_KEYWORD = "fusedml_layout"


class Layout(NamedTuple):
    """What a fused encoder tells its layers about one call."""

    sequences: Sequences | None = None  # if the hidden states come packed
    padding: Tensor | None = None  # [batch, length, 1]: positions to return as zeros
    packing: Packing | None = None  # for each layer to pack by, if the hidden states between layers cannot be
    last: tuple[nn.Module, Sequences] | None = None  # the last layer, and the tokens that are read of it


def parts_of(layer: nn.Module, family: Family) -> Parts:
    parts: Parts = {"": layer}
    for path, parent_path, name in family.steps:
        parent = parts[parent_path]
        # An activation may be a plain function.
        parts[path] = None if parent is None else parent._modules.get(name, parent.__dict__.get(name))
    return parts


def is_requested(option: str, config: Any, kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get(option, getattr(config, option)))


def stock_path_reason(parts: Parts, family: Family, mask: Any, kwargs: dict[str, Any]) -> str | None:
    """Why this call of a layer has to run transformers' own code, if it has to."""
    for path in family.containers:
        container = parts[path]
        if container is not None and type(container).__module__ != family.module:
            return f"its {path} has been replaced by a {type(container).__name__}"
        if container is not None and is_observed(container):
            return f"its {path} has a hook, which fusing would bypass"
    core = parts[family.attention.core]
    if "feed_forward_chunk" in parts[""].__dict__ or core.scaling != getattr(core, family.attention.head_size) ** -0.5:
        return "its feed_forward_chunk or its attention's scaling has been changed"
    config = core.config
    if (implementation := config._attn_implementation) not in ("sdpa", "eager"):
        return f"the model is set to {implementation} attention"
    if implementation == "eager" and mask is not None and not mask.is_floating_point():
        return "eager attention adds even a boolean mask to its scores"
    if is_requested("output_attentions", config, kwargs):
        return "attentions are requested"
    if kwargs.get("cache") is not None or kwargs.get("past_key_values") is not None:
        return "it is decoding with a cache"
    return None


def packing_obstacle(parts: Parts, family: Family) -> str | None:
    """Why some part of a layer has to be given whole padded batches, if one has."""
    for path in family.leaves:
        leaf = parts[path]
        if isinstance(leaf, nn.Module) and is_observed(leaf):
            return f"its {path} has a hook, which should see whole batches"
        if isinstance(leaf, nn.Module) and not _treats_tokens_alone(leaf):
            return f"its {path} is a {type(leaf).__name__}, which may read across tokens"
    return None


def _treats_tokens_alone(module: nn.Module) -> bool:
    kind = type(module)
    if kind in (nn.Linear, nn.LayerNorm, nn.Dropout, nn.GELU, nn.ReLU, nn.SiLU):
        return True
    return kind.__module__.startswith(("fusedml.", "transformers.activations", "peft.tuners.lora.", "bitsandbytes."))


def forward(
    parts: Parts,
    family: Family,
    hidden: Tensor,
    mask: Tensor | None,
    layout: Layout,
    memory: Tensor | None,
    kwargs: dict[str, Any],
) -> Tensor:
    if layout.packing is not None and packing_obstacle(parts, family) is None:
        packed = _run(parts, family, layout.packing.pack(hidden), layout.packing.sequences, memory, kwargs)
        return layout.packing.unpack(packed)
    where = layout.last[1] if layout.last is not None and layout.last[0] is parts[""] else layout.sequences or mask
    return zero_padding(_run(parts, family, hidden, where, memory, kwargs), layout)


def is_causal(parts: Parts, family: Family, kwargs: dict[str, Any]) -> bool:
    """For a call with no mask: transformers leaves out a purely causal one when SDPA will be told instead."""
    core = parts[family.attention.core]
    causal = core.is_causal if kwargs.get("is_causal") is None else kwargs["is_causal"]
    return causal and core.config._attn_implementation == "sdpa"


def zero_padding(hidden: Tensor, layout: Layout) -> Tensor:
    return hidden if layout.padding is None else hidden.masked_fill(layout.padding, 0)


def _run(
    parts: Parts,
    family: Family,
    hidden: Tensor,
    where: Sequences | Tensor | None,
    memory: Tensor | None,
    kwargs: dict[str, Any],
) -> Tensor:
    names, causal = family.feed_forward, where is None and is_causal(parts, family, kwargs)
    feed_forward = blocks.FeedForward(parts[names.up], parts[names.activation], parts[names.down])
    sublayers = [_attention(parts, family.attention, None, where, causal)]
    if memory is not None and family.cross_attention is not None:
        sublayers.append(_attention(parts, family.cross_attention, memory, kwargs.get("encoder_attention_mask"), False))
    sublayers.append(Sublayer(feed_forward, parts[names.dropout], parts[names.norm]))
    return blocks.run_sublayers(hidden, sublayers, family.norm_first)


def _attention(parts: Parts, names: AttentionNames, memory: Tensor | None, where: Any, causal: bool) -> Sublayer:
    core, projections = parts[names.core], [parts[path] for path in names.projections]
    head_size, dropout_p = getattr(core, names.head_size), 0.0
    if core.training:
        dropout = getattr(core, names.weights_dropout)
        dropout_p = getattr(dropout, "p", dropout)

    def body(x: Tensor) -> blocks.Branch:
        if memory is None:
            heads, x = attending.self_attention(x, projections, head_size, where, dropout_p, causal)
        else:
            heads = attending.cross_attention(x, memory, projections, head_size, where, dropout_p)
        return blocks.project(parts[names.output], heads, x)

    return Sublayer(body, None if names.dropout is None else parts[names.dropout], parts[names.norm])
