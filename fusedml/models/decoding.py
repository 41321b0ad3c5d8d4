"""Writing a sequence a token at a time, for any model that can score the next one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# From every token so far, and the state that the last call returned, to the next token's logits and a new state.
Step = Callable[[Tensor, Any], tuple[Tensor, Any]]

_STEPS_BETWEEN_CHECKS = {"cuda": 8}  # asking whether all have ended waits for the device


@torch.no_grad()
def decode(
    step: Step,
    prompt: Tensor,
    max_new_tokens: int,
    end_id: int | Sequence[int] | None = None,
    pad_id: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
) -> Tensor:
    """The prompt, [batch, length], and what follows it. A row is filled out with `pad_id` after any `end_id`.

    A `temperature` of 0 takes the likeliest token. Any other samples, from the `top_k` likeliest if that is given.
    """
    if max_new_tokens < 0 or not temperature >= 0 or (top_k is not None and top_k < 1):
        raise ValueError("max_new_tokens and temperature must not be negative, and top_k must be at least 1")
    tokens, state, every = prompt, None, _STEPS_BETWEEN_CHECKS.get(prompt.device.type, 1)
    ended = prompt.new_zeros(len(prompt), dtype=torch.bool)
    ends = prompt.new_tensor(() if end_id is None else end_id).flatten()
    for count in range(1, max_new_tokens + 1):
        logits, state = step(tokens, state)
        chosen = _sample(logits, temperature, top_k) if temperature else logits.argmax(1)
        if len(ends):
            chosen = torch.where(ended, ends[0] if pad_id is None else pad_id, chosen)
            ended = ended | (chosen[:, None] == ends).any(1)
        tokens = torch.cat([tokens, chosen[:, None]], dim=1)
        if len(ends) and count % every == 0 and ended.all():
            break
    if not len(ends) or not len(tokens):
        return tokens
    unended = (torch.isin(tokens[:, prompt.shape[1] :], ends).cumsum(1) == 0).sum(1)
    return tokens[:, : prompt.shape[1] + int(unended.max()) + 1]


def _sample(logits: Tensor, temperature: float, top_k: int | None) -> Tensor:
    best = None if top_k is None else logits.topk(min(top_k, logits.shape[1]))
    drawn = ((logits if best is None else best.values).float() / temperature).softmax(1).multinomial(1)
    return (drawn if best is None else best.indices.gather(1, drawn))[:, 0]
