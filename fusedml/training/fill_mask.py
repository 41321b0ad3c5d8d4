"""Asking a model which words belong at [MASK]."""

from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer

from fusedml.models import BertForMaskedLM, BertForPreTraining
from fusedml.training.split import Spans
from fusedml.training.vocabulary import CLS, MASK, SEP

_EXAMPLE_TOKENS = 21

Predictor = BertForMaskedLM | BertForPreTraining


class Guess(NamedTuple):
    token: str
    probability: float


class Example(NamedTuple):
    text: str
    answer: str
    guesses: list[Guess]


def fill_mask(
    model: BertForMaskedLM, tokenizer: Tokenizer, text: str, top_k: int = 5, longest: int | None = None
) -> list[list[Guess]]:
    """The likeliest tokens for each [MASK] in the text."""
    if top_k < 1:
        raise ValueError(f"the number of guesses must be at least 1, not {top_k}")
    ids = tokenizer.encode(text.encode(errors="replace").decode()).ids
    if tokenizer.token_to_id(MASK) not in ids:
        raise ValueError(f"the text has no {MASK} to fill")
    longest = min(model.config.max_position_embeddings, longest or len(ids))
    if len(ids) > longest:
        raise ValueError(f"the text has {len(ids)} tokens, and the model was trained on at most {longest}")
    return _guesses(model, tokenizer, ids, top_k)


def examples(model: Predictor, tokenizer: Tokenizer, text: np.ndarray, pieces: Spans, count: int = 3) -> list[Example]:
    """Hides the word nearest the middle of a few stretches of the text, and has the model guess it."""
    found = []
    every = max(len(pieces.starts) // count, 1)
    for start, length in zip(*pieces.take(slice(0, every * count, every)), strict=True):
        ids = text[start : start + min(length, _EXAMPLE_TOKENS)].tolist()
        tokens = [*map(tokenizer.id_to_token, ids), ""]
        words = [i for i in range(len(ids)) if tokens[i].isalpha() and not tokens[i + 1].startswith("##")]
        hidden = min(words or range(len(ids)), key=lambda i: abs(i - len(ids) // 2))
        ids[hidden] = tokenizer.token_to_id(MASK)
        [guesses] = _guesses(model, tokenizer, [tokenizer.token_to_id(CLS), *ids, tokenizer.token_to_id(SEP)], top_k=5)
        found.append(Example(tokenizer.decode(ids, skip_special_tokens=False), tokens[hidden], guesses))
    return found


@torch.no_grad()
def _guesses(model: Predictor, tokenizer: Tokenizer, ids: list[int], top_k: int) -> list[list[Guess]]:
    input_ids = torch.tensor([ids], device=model.device)
    hidden = model.bert(input_ids).last_hidden_state[input_ids == tokenizer.token_to_id(MASK)]
    best = model.cls.predictions(hidden).float().softmax(-1).topk(min(top_k, model.config.vocab_size))
    return [
        [Guess(tokenizer.id_to_token(index) or f"[{index}]", p) for index, p in zip(*row, strict=True)]
        for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]
