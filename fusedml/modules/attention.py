"""Multi-head attention."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedml import backend, functional
from fusedml.modules import attending
from fusedml.modules.blocks import Branch, project_with
from fusedml.modules.hooks import is_plain_tensor, keep_off_fast_path
from fusedml.modules.nested import is_nested_batch, map_packed
from fusedml.modules.packing import Sequences


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention` on flash attention.

    Flash attention never holds the weights, so with `need_weights=True`, which is torch's default, torch's code runs.
    """

    @functools.wraps(nn.MultiheadAttention.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_forward_pre_hook(keep_off_fast_path)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        call = query, key, value, key_padding_mask, attn_mask, is_causal
        if need_weights or not self.takes(*call):
            # A malformed call gets torch's own error this way.
            return super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            )
        if query.is_nested:
            return map_packed(lambda x, sequences: self.attend_packed(x, sequences).whole(), query), None
        return functional.linear(
            self._heads(*call, for_residual=False)[0], self.out_proj.weight, self.out_proj.bias
        ), None

    def takes(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None,
        attn_mask: Tensor | None,
        is_causal: bool,
    ) -> bool:
        """Whether a call is well formed."""
        if query.is_nested or key.is_nested or value.is_nested:
            unmasked = key_padding_mask is None and attn_mask is None and not is_causal
            return (
                unmasked and self.batch_first and is_nested_batch(query) and self._is_one_projection(query, key, value)
            )
        if query.ndim not in (2, 3) or key.ndim != query.ndim or key.shape[:-1] != value.shape[:-1]:
            return False
        (batch, queries), (key_batch, keys) = self._batch_and_length(query), self._batch_and_length(key)
        widths = query.shape[-1], key.shape[-1], value.shape[-1]
        return (
            batch == key_batch
            and widths == (self.embed_dim, self.kdim, self.vdim)
            and _is_mask(key_padding_mask, (batch, keys) if query.ndim == 3 else (keys,))
            and (_is_mask(attn_mask, (queries, keys)) or _is_mask(attn_mask, (batch * self.num_heads, queries, keys)))
            and not (is_causal and attn_mask is None)
        )

    def attend(
        self, query: Tensor, memory: Tensor, key_padding_mask: Tensor | None, attn_mask: Tensor | None, is_causal: bool
    ) -> Branch:
        heads, residual = self._heads(query, memory, memory, key_padding_mask, attn_mask, is_causal, query is memory)
        return project_with(self.out_proj.weight, self.out_proj.bias, heads, residual)

    def attend_packed(self, x: Tensor, sequences: Sequences) -> Branch:
        qkv, residual = self._project_jointly(x, for_residual=True)
        dropout_p = self.dropout if self.training else 0.0
        heads = attending.attend_to_itself(qkv, self.head_dim, sequences, dropout_p, False)
        return project_with(self.out_proj.weight, self.out_proj.bias, heads, residual)

    def _project_jointly(self, x: Tensor, for_residual: bool) -> tuple[Tensor, Tensor]:
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if not for_residual or backend.prefers_torch(x) or not is_plain_tensor(weight):
            return functional.linear(x, weight, bias), x
        return functional.joint_linear(x, [weight], None if bias is None else [bias])

    def _heads(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None,
        attn_mask: Tensor | None,
        is_causal: bool,
        for_residual: bool,
    ) -> tuple[Tensor, Tensor]:
        """Every head's output side by side, in the query's own layout, and the query to use as a residual."""
        # As in torch, is_causal is a promise about attn_mask, and is used only where it is the only mask.
        causal = bool(is_causal) and key_padding_mask is None
        mask = self._merged_mask(key_padding_mask, None if causal else attn_mask)
        options = mask, self.dropout if self.training else 0.0, causal
        if self._is_one_projection(query, key, value):
            qkv, query = self._project_jointly(query, for_residual)
            heads = attending.attend_to_itself(self._batch_first(qkv), self.head_dim, *options)
        else:
            q, k, v = map(self._batch_first, self._project(query, key, value))
            heads = attending.attend(
                q, self._extended(k, self.bias_k), self._extended(v, self.bias_v), self.head_dim, *options
            )
        return heads[0] if query.ndim == 2 else self._batch_first(heads), query

    def _is_one_projection(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        return query is key and key is value and self._qkv_same_embed_dim and not self._extra_keys

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        weights: Any = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        if self._qkv_same_embed_dim:
            weights = self.in_proj_weight.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [functional.linear(*operands) for operands in zip((query, key, value), weights, biases, strict=True)]

    @property
    def _extra_keys(self) -> int:
        return (self.bias_k is not None) + self.add_zero_attn

    def _extended(self, tokens: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            tokens = torch.cat([tokens, learned.to(tokens.dtype).expand(tokens.shape[0], 1, -1)], dim=1)
        return F.pad(tokens, (0, 0, 0, 1)) if self.add_zero_attn else tokens

    def _merged_mask(self, key_padding_mask: Tensor | None, attn_mask: Tensor | None) -> Tensor | None:
        """For [batch, heads, queries, keys]. torch's modules hide with True, and its function shows with True."""
        masks = []
        if attn_mask is not None:
            masks.append(attn_mask if attn_mask.ndim == 2 else attn_mask.unflatten(0, (-1, self.num_heads)))
        if key_padding_mask is not None:
            masks.append(key_padding_mask[..., None, None, :])
        if not masks:
            return None
        masks.sort(key=lambda mask: not mask.is_floating_point())
        merged = masks[0]
        for other in masks[1:]:
            if other.is_floating_point():
                merged = merged + other
            else:
                merged = torch.where(other, -torch.inf if merged.is_floating_point() else True, merged)
        merged = F.pad(merged, (0, self._extra_keys)) if self._extra_keys else merged
        return merged if merged.is_floating_point() else ~merged

    def _batch_first(self, tensor: Tensor) -> Tensor:
        """Also its own inverse, for a batch."""
        return tensor[None] if tensor.ndim == 2 else tensor if self.batch_first else tensor.transpose(0, 1)

    def _batch_and_length(self, tensor: Tensor) -> tuple[int, int]:
        first, second = tensor.shape[:2]
        return (1, first) if tensor.ndim == 2 else (first, second) if self.batch_first else (second, first)


def _is_mask(mask: Tensor | None, shape: tuple[int, ...]) -> bool:
    return mask is None or (mask.shape == shape and (mask.dtype == torch.bool or mask.is_floating_point()))
