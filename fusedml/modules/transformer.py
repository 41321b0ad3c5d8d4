"""Transformer layers. A layer whose attention is hooked or replaced runs torch's forward, on our children."""

import functools
from typing import Any

from torch import Tensor, nn

from fusedml.modules import blocks
from fusedml.modules.attention import MultiheadAttention
from fusedml.modules.blocks import Sublayer
from fusedml.modules.hooks import is_plain
from fusedml.modules.nested import map_packed
from fusedml.modules.normalization import LayerNorm
from fusedml.modules.swap import swap_class


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer`, fused."""

    @functools.wraps(nn.TransformerEncoderLayer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _adopt_children(self)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        attention: Any = self.self_attn
        masks = src_key_padding_mask, src_mask, is_causal
        if not (keeps_blocks(self, nn.TransformerEncoderLayer) and _takes(attention, src, src, masks)):
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)

        def run(x: Tensor, attend: Any) -> Tensor:
            sublayers = Sublayer(attend, self.dropout1, self.norm1), _feed_forward(self, self.dropout2, self.norm2)
            return blocks.run_sublayers(x, sublayers, self.norm_first)

        if src.is_nested:
            return map_packed(lambda packed, where: run(packed, lambda x: attention.attend_packed(x, where)), src)
        return run(src, lambda x: attention.attend(x, x, *masks))


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """`torch.nn.TransformerDecoderLayer`, fused."""

    @functools.wraps(nn.TransformerDecoderLayer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _adopt_children(self)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        own: Any = self.self_attn
        cross: Any = self.multihead_attn
        own_masks = tgt_key_padding_mask, tgt_mask, tgt_is_causal
        cross_masks = memory_key_padding_mask, memory_mask, memory_is_causal
        if not (
            keeps_blocks(self, nn.TransformerDecoderLayer)
            and not tgt.is_nested
            and _takes(own, tgt, tgt, own_masks)
            and _takes(cross, tgt, memory, cross_masks)
        ):
            return super().forward(
                tgt,
                memory,
                tgt_mask,
                memory_mask,
                tgt_key_padding_mask,
                memory_key_padding_mask,
                tgt_is_causal,
                memory_is_causal,
            )
        sublayers = decoder_sublayers(
            self, lambda x: own.attend(x, x, *own_masks), lambda x: cross.attend(x, memory, *cross_masks)
        )
        return blocks.run_sublayers(tgt, sublayers, self.norm_first)


def decoder_sublayers(layer: Any, to_target: Any, to_source: Any) -> list[Sublayer]:
    return [
        Sublayer(to_target, layer.dropout1, layer.norm1),
        Sublayer(to_source, layer.dropout2, layer.norm2),
        _feed_forward(layer, layer.dropout3, layer.norm3),
    ]


def _adopt_children(layer: nn.Module) -> None:
    ours: dict[type, type[nn.Module]] = {nn.MultiheadAttention: MultiheadAttention, nn.LayerNorm: LayerNorm}
    for child in layer.children():
        if type(child) in ours:
            swap_class(child, ours[type(child)])


def keeps_blocks(layer: nn.Module, stock: type) -> bool:
    """People change a layer by overriding these, which the fused forward would not call."""
    return not any(
        name in layer.__dict__ or getattr(type(layer), name, None) is not getattr(stock, name, None)
        for name in ("_sa_block", "_mha_block", "_ff_block")
    )


def _takes(attention: Any, x: Tensor, memory: Tensor, masks: tuple) -> bool:
    return is_plain(attention, MultiheadAttention) and attention.takes(x, memory, memory, *masks)


def _feed_forward(layer: Any, dropout: nn.Module, norm: nn.Module) -> Sublayer:
    return Sublayer(blocks.FeedForward(layer.linear1, layer.activation, layer.linear2, layer.dropout), dropout, norm)
