"""From a run's options to its tokenizer and batches."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer

from fusedml.training import cache
from fusedml.training.batches import Batches
from fusedml.training.corpus import Corpus
from fusedml.training.options import PretrainOptions
from fusedml.training.python_docs import python_docs
from fusedml.training.split import hold_out, training_counts
from fusedml.training.vocabulary import UNK, embedding_rows, load_tokenizer

_NOTABLE_UNKNOWN_SHARE = 0.01


class PretrainingData(NamedTuple):
    tokenizer: Tokenizer
    training: Batches
    held_out: Batches
    log_frequencies: torch.Tensor


def prepare(options: PretrainOptions, say: Callable[[str], None]) -> PretrainingData:
    if not options.paths:
        say("No corpus given: training on Python's own documentation")
    corpus = Corpus(options.paths or [python_docs(cache.cache_folder())])
    if options.tokenizer is None:
        say("Preparing the vocabulary")
        tokenizer = cache.trained_tokenizer(corpus, options.vocab_size)
    else:
        tokenizer = load_tokenizer(options.tokenizer)
    say("Tokenizing")
    tokens, boundaries = cache.tokenized(corpus, tokenizer)
    split = hold_out(boundaries)
    counts = training_counts(tokens, split, embedding_rows(tokenizer))

    unknown = counts[tokenizer.token_to_id(UNK)] / counts.sum()
    remedy = "raise --vocab-size" if options.tokenizer is None else "leave out --tokenizer to train one that fits"
    if unknown == 1:
        raise ValueError(f"every token of the text is {UNK}: {remedy}")
    say(f"{counts.sum():,} tokens to train on, from a vocabulary of {len(counts):,}. Held out: {split.description}")
    if unknown > _NOTABLE_UNKNOWN_SHARE:
        say(f"Warning: {unknown:.0%} of the tokens are {UNK}; {remedy}")

    training, held_out = (
        Batches(tokens, part, tokenizer, options.seq_len, options.batch_tokens)
        for part in (split.training, split.held_out)
    )
    # Each count is raised by one, or a token seen only in held-out text would cost an infinite loss.
    log_frequencies = np.log((counts + 1) / (counts + 1).sum())
    return PretrainingData(tokenizer, training, held_out, torch.from_numpy(log_frequencies).float())
