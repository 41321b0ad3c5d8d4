"""Starting a run from a model that exists already."""

import hashlib
from typing import Any, TypeVar

import torch
from tokenizers import Tokenizer

from fusedml import backend
from fusedml.models.pretrained import Pretrained
from fusedml.training.ranks import Ranks
from fusedml.training.reporter import Reporter
from fusedml.training.vocabulary import embedding_rows

Model = TypeVar("Model", bound=Pretrained)


def load(kind: type[Model], source: str, ranks: Ranks, reporter: Reporter, **changes: Any) -> Model:
    """The leader reads it. The others get its shape here, and its weights when the loop starts."""
    if not ranks.leads:
        return kind(kind._CONFIG.from_dict(ranks.from_leader(None)))
    model, fresh = kind.with_new_head(source, torch.float32, **changes)
    ranks.from_leader(model.config.to_dict())
    if fresh:
        reporter.say(f"{source} has no {', '.join(fresh)} to use, so that starts from random weights")
    return model


def digest_of(model: Any, ranks: Ranks) -> str:
    """Of the leader's weights."""
    digest = hashlib.sha256()
    for name, param in model.named_parameters():
        if name.startswith(("bert.embeddings.", "bert.encoder.", "transformer.")):  # a head may be new
            digest.update(param.detach().contiguous().numpy())
    return ranks.from_leader(digest.hexdigest())


def check_fit(config: Any, tokenizer: Tokenizer, seq_len: int, pairs: bool) -> None:
    if (tokens := embedding_rows(tokenizer)) > config.vocab_size:
        raise ValueError(f"the tokenizer has {tokens:,} tokens, and the model has room for {config.vocab_size:,}")
    if seq_len > config.max_position_embeddings:
        raise ValueError(f"--seq-len is {seq_len}, and the model has {config.max_position_embeddings} positions")
    if pairs and config.type_vocab_size < 2:
        raise ValueError("the model has one token type, so it cannot take pairs of texts")


def announcement(name: str, model: Pretrained, length: str, ranks: Ranks) -> str:
    size = sum(param.numel() for param in model.parameters()) / 1e6
    runs_on = "Triton kernels" if backend.uses_kernels(ranks.device) else "plain PyTorch"
    processes = f" in {ranks.size} processes" if ranks.size > 1 else ""
    return f"Training {name} ({size:.1f}M parameters) for {length}, on {ranks.device.type}{processes} with {runs_on}"
