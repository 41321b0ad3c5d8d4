"""GPT-2 with its language-model head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedml.models.bert.model import PackedBatch
from fusedml.models.cache import Cache
from fusedml.models.decoding import decode
from fusedml.models.gpt2.config import GPT2Config
from fusedml.models.gpt2.layers import Stack
from fusedml.models.outputs import CausalOutput
from fusedml.models.pretrained import Pretrained
from fusedml.modules import blocks

_IGNORED = -100


class GPT2LMHeadModel(Pretrained):
    """transformers' class of that name. In training mode with `labels` the logits are never held, and are None."""

    config: GPT2Config
    _CONFIG, _BASE = GPT2Config, "transformer"

    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        self.transformer = Stack(self.config)
        self.lm_head = nn.Linear(self.config.n_embd, self.config.vocab_size, bias=False)
        self._initialize(self)
        for name, param in self.named_parameters():
            if name.endswith("c_proj.weight"):  # so that the residual stream does not grow with depth
                param.data /= (2 * self.config.n_layer) ** 0.5
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.transformer.wte.weight

    def summed_losses(self, batch: PackedBatch, labels: Tensor) -> Tensor:
        """As a vector of one, with `labels` already shifted. Nothing is read back, for CUDA graphs."""
        hidden = self.transformer(batch.words, batch.position_ids, batch.sequences)
        return blocks.output_loss(self.lm_head, hidden, labels, "sum")[None]

    def forward(
        self,
        input_ids: Tensor,
        past_key_values: Cache | None = None,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        use_cache = not self.training if use_cache is None else use_cache
        cache = Cache() if use_cache and past_key_values is None else past_key_values
        hidden, loss = self._hidden(input_ids, cache, attention_mask, position_ids), None
        if labels is not None:
            if labels.shape != input_ids.shape:
                raise ValueError(f"labels must have shape {list(input_ids.shape)}, not {list(labels.shape)}")
            loss = blocks.output_loss(
                self.lm_head, hidden.flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=_IGNORED).flatten()
            )
        logits = None if labels is not None and self.training else blocks.apply_linear(self.lm_head, hidden)
        return CausalOutput.of(loss, logits, cache).given(return_dict)

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        max_new_tokens: int = 20,
        do_sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = 50,
        eos_token_id: int | list[int] | None = None,
        pad_token_id: int | None = None,
    ) -> Tensor:
        """The prompts and their continuations. Prompts of several lengths are padded on the left."""
        if input_ids.ndim != 2 or not 0 < input_ids.shape[1] <= self.config.n_positions - max_new_tokens:
            raise ValueError(
                f"input_ids must be [batch, length], with at least one token and room for {max_new_tokens} more in the "
                f"model's {self.config.n_positions} positions, not {list(input_ids.shape)}"
            )
        mask = (
            None
            if attention_mask is None or attention_mask.all()
            else F.pad(attention_mask != 0, (0, max_new_tokens), value=1)
        )
        if mask is not None and not mask[:, input_ids.shape[1] - 1].all():
            raise ValueError("a prompt ends in padding; pad on the left, as with the tokenizer's padding_side='left'")
        positions = None if mask is None else (mask.cumsum(1) - 1).clamp(min=0)

        def step(tokens: Tensor, cache: Cache | None) -> tuple[Tensor, Cache]:
            cache = cache or Cache()
            new = slice(cache.length, tokens.shape[1])
            given = (None, None) if mask is None or positions is None else (mask[:, : new.stop], positions[:, new])
            return blocks.apply_linear(self.lm_head, self._hidden(tokens[:, new], cache, *given)[:, -1]), cache

        end_id = self.config.eos_token_id if eos_token_id is None else eos_token_id
        pad_id = self.config.pad_token_id if pad_token_id is None else pad_token_id
        return decode(step, input_ids, max_new_tokens, end_id, pad_id, temperature * do_sample, top_k or None)

    def _hidden(self, ids: Tensor, cache: Cache | None, mask: Tensor | None, positions: Tensor | None) -> Tensor:
        if ids.ndim != 2 or ids.is_floating_point():
            raise ValueError(f"input_ids must be integers of [batch, length], not {ids.dtype} {list(ids.shape)}")
        past = 0 if cache is None else cache.length
        total = past + ids.shape[1]
        if positions is None and total > self.config.n_positions:
            raise ValueError(f"the text is {total} tokens long, and the model has {self.config.n_positions} positions")
        if mask is not None and mask.shape != (len(ids), total):
            raise ValueError(f"attention_mask must have shape {[len(ids), total]}, not {list(mask.shape)}")
        new = torch.arange(past, total, device=ids.device)
        visible = None if mask is None else (mask != 0)[:, None, None]
        if past and ids.shape[1] > 1:  # is_causal counts from the first key, and these queries come later
            earlier = torch.arange(total, device=ids.device) <= new[:, None]
            visible = earlier if visible is None else visible & earlier
        hidden = self.transformer(ids, new if positions is None else positions, visible, cache)
        if cache is not None:
            cache.length = total
        return hidden
