"""GPT-2's layers. The nesting of modules is what gives transformers' keys."""

import functools
from typing import Any

from torch import Tensor, nn

from fusedml.models.cache import Cache
from fusedml.models.gpt2.config import GPT2Config
from fusedml.modules import LayerNorm, attending, blocks
from fusedml.modules.blocks import Sublayer
from fusedml.modules.hooks import is_plain
from fusedml.modules.packing import Sequences


class Attention(nn.Module):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        super().__init__()
        self.c_attn = blocks.TransposedLinear(config.n_embd, 3 * config.n_embd)
        self.c_proj = blocks.TransposedLinear(config.n_embd, config.n_embd)
        self.attn_dropout, self.resid_dropout = nn.Dropout(config.attn_pdrop), nn.Dropout(config.resid_pdrop)
        self.head_size, self.layer = config.n_embd // config.n_head, layer

    def forward(self, x: Tensor, where: Sequences | Tensor | None, cache: Cache | None) -> blocks.Branch:
        qkv, dropout_p = self.c_attn(x), blocks.rate_of(self.attn_dropout)
        if cache is None or isinstance(where, Sequences):
            return blocks.project(self.c_proj, attending.attend_to_itself(qkv, self.head_size, where, dropout_p, True))
        return blocks.project(self.c_proj, cache.attend(self.layer, qkv, self.head_size, where, dropout_p))


class MLP(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        inner = config.n_inner or 4 * config.n_embd
        self.c_fc, self.c_proj = (
            blocks.TransposedLinear(config.n_embd, inner),
            blocks.TransposedLinear(inner, config.n_embd),
        )
        self.act, self.dropout = nn.GELU(config.gelu_approximation), nn.Dropout(config.resid_pdrop)

    def forward(self, x: Tensor) -> blocks.Branch:
        return blocks.project(self.c_proj, blocks.activated(x, self.c_fc, self.act))


class Block(nn.Module):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        super().__init__()
        self.ln_1, self.attn = LayerNorm(config.n_embd, config.layer_norm_epsilon), Attention(config, layer)
        self.ln_2, self.mlp = LayerNorm(config.n_embd, config.layer_norm_epsilon), MLP(config)

    def forward(self, x: Tensor, where: Sequences | Tensor | None, cache: Cache | None) -> Tensor:
        return blocks.run_sublayers(x, self.sublayers(where, cache), norm_first=True)

    def sublayers(self, where: Sequences | Tensor | None, cache: Cache | None) -> list[Sublayer]:
        attention = functools.partial(self.attn, where=where, cache=cache)
        return [
            Sublayer(attention, self.attn.resid_dropout, self.ln_1),
            Sublayer(self.mlp, self.mlp.dropout, self.ln_2),
        ]


class Stack(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.wte, self.wpe = (nn.Embedding(size, config.n_embd) for size in (config.vocab_size, config.n_positions))
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.ln_f = LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, ids: Tensor, positions: Tensor, where: Any, cache: Cache | None = None) -> Tensor:
        x = self.drop(self.wte(ids) + self.wpe(positions))
        if all(is_plain(block, Block) for block in self.h):
            # As one run of sublayers, so that every sum is fused with the next norm, across blocks too.
            sublayers = [sublayer for block in self.h for sublayer in block.sublayers(where, cache)]  # type: ignore[operator]
            return self.ln_f(blocks.run_sublayers(x, sublayers, norm_first=True))
        for block in self.h:
            x = block(x, where, cache)
        return self.ln_f(x)
