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
from fusedml.training.split import hold_out, nothing_held_out, training_counts
from fusedml.training.vocabulary import LONGEST_WORD, UNK, embedding_rows, load_tokenizer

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
    unknown_id = tokenizer.token_to_id(UNK)
    if all((tokens[start : start + length] == unknown_id).all() for start, length in zip(*split.held_out, strict=True)):
        split = nothing_held_out(boundaries, f"that part is all {UNK}")
    counts = training_counts(tokens, split, embedding_rows(tokenizer))

    unknown = counts[unknown_id] / counts.sum()
    if options.tokenizer is not None:
        remedy = "leave out --tokenizer to train one that fits"
    else:
        remedy = f"put spaces in words of over {LONGEST_WORD} characters"
        remedy += ", or raise --vocab-size" if len(counts) >= 0.8 * options.vocab_size else ""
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
