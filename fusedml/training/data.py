"""From a pretraining run's options to its tokenizer and tokens. The leader makes them, and the others get copies."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from fusedml.training import cache
from fusedml.training.corpus import Corpus
from fusedml.training.pretrain_options import PretrainOptions
from fusedml.training.python_docs import python_docs
from fusedml.training.ranks import Ranks
from fusedml.training.reporter import Reporter
from fusedml.training.split import Split, hold_out, nothing_held_out, training_counts
from fusedml.training.vocabulary import LONGEST_WORD, NOTABLE_UNKNOWN_SHARE, UNK, embedding_rows, load_tokenizer


class PretrainingData(NamedTuple):
    tokenizer: Tokenizer
    tokens: np.ndarray
    split: Split
    log_frequencies: np.ndarray
    digest: str  # of the text


def prepare(options: PretrainOptions, ranks: Ranks, reporter: Reporter) -> PretrainingData:
    digest, serialized = ranks.from_leader(_tokenize(options, reporter) if ranks.leads else None)
    tokenizer = Tokenizer.from_str(serialized)
    for path in cache.token_files(digest, tokenizer):
        ranks.file_from_leader(path)
    tokens, boundaries = cache.open_tokens(digest, tokenizer)

    split, unknown_id = hold_out(boundaries), tokenizer.token_to_id(UNK)
    if all((tokens[start : start + length] == unknown_id).all() for start, length in zip(*split.held_out, strict=True)):
        split = nothing_held_out(boundaries, f"that part is all {UNK}")
    counts = training_counts(tokens, split, embedding_rows(tokenizer))
    unknown, remedy = counts[unknown_id] / counts.sum(), _remedy(options, len(counts))
    if unknown == 1:
        raise ValueError(f"every token of the text is {UNK}: {remedy}")
    reporter.say(
        f"{counts.sum():,} tokens to train on, from a vocabulary of {len(counts):,}. Held out: {split.description}"
    )
    if unknown > NOTABLE_UNKNOWN_SHARE:
        reporter.say(f"Warning: {unknown:.0%} of the tokens are {UNK}; {remedy}")
    # Each count is raised by one, or a token seen only in held-out text would cost an infinite loss.
    return PretrainingData(tokenizer, tokens, split, np.log((counts + 1) / (counts + 1).sum()), digest)


def _tokenize(options: PretrainOptions, reporter: Reporter) -> tuple[str, str]:
    """Leaves the tokens in the cache, and returns the text's digest and the tokenizer's JSON."""
    given = options.tokenizer or options.init_from
    tokenizer = None if given is None else load_tokenizer(given)
    if options.init_from and options.tokenizer:
        _check_same_vocabulary(options.init_from, options.tokenizer)
    if options.paths:
        corpus = Corpus(options.paths, options.text_field, options.encoding, reporter, without=options.out)
    else:
        reporter.say("No corpus given: training on Python's own documentation")
        corpus = Corpus([python_docs(cache.cache_folder())], reporter=reporter)
    if tokenizer is None:
        reporter.say("Preparing the vocabulary")
        tokenizer = cache.trained_tokenizer(corpus, options.vocab_size, options.cased)
    reporter.say("Tokenizing")
    cache.tokenized(corpus, tokenizer)
    return corpus.digest, tokenizer.to_str()


def _check_same_vocabulary(model: str, tokenizer: str) -> None:
    with suppress(FileNotFoundError):  # a model with no tokenizer of its own is what the flag is for
        if not load_tokenizer(model).get_vocab().items() <= load_tokenizer(tokenizer).get_vocab().items():
            raise ValueError(f"--tokenizer {tokenizer} numbers its tokens otherwise than {model} was trained on")


def _remedy(options: PretrainOptions, vocab_size: int) -> str:
    if options.tokenizer or options.init_from:
        source = "--init-from" if options.init_from else "--tokenizer"
        return f"its tokenizer does not cover this text, so leave out {source} to train one that fits"
    remedy = f"put spaces in words of over {LONGEST_WORD} characters"
    return remedy + (", or raise --vocab-size" if vocab_size >= 0.8 * options.vocab_size else "")
