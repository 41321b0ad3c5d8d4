"""Vocabularies and tokenized text, kept between runs under names that are digests of what made them.

The cache is outside the model folder, because its tokens give back the text, and model folders get shared.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from fusedml.models.folder import replacing
from fusedml.training.corpus import END_OF_DOCUMENT, Corpus
from fusedml.training.vocabulary import embedding_rows, load_tokenizer, train_tokenizer

# Raise this when the same text would give another vocabulary or other files.
_VERSION = 2
_CHARACTERS_AT_ONCE = 1 << 20
_ABSENT_OR_DAMAGED = FileNotFoundError, EOFError, ValueError


class TokenizedText(NamedTuple):
    tokens: np.ndarray  # memory-mapped, with no [CLS] or [SEP]
    boundaries: np.ndarray  # document i is tokens[boundaries[i] : boundaries[i + 1]]


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("FUSEDML_CACHE") or Path(base, "fusedml")) / f"text-v{_VERSION}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def trained_tokenizer(corpus: Corpus, vocab_size: int, cased: bool = False) -> Tokenizer:
    path = cache_folder() / f"{corpus.digest}-{vocab_size}-{'cased' if cased else 'uncased'}.json"
    with suppress(*_ABSENT_OR_DAMAGED):
        return load_tokenizer(path)
    tokenizer = train_tokenizer(corpus, vocab_size, cased)
    with replacing(path) as partial:
        partial.write_text(tokenizer.to_str(), encoding="utf-8")
    return load_tokenizer(path)


def token_files(text_digest: str, tokenizer: Tokenizer) -> tuple[Path, Path]:
    name = hashlib.sha256((text_digest + tokenizer.to_str()).encode()).hexdigest()
    return cache_folder() / f"{name}.tokens", cache_folder() / f"{name}.boundaries"


def open_tokens(text_digest: str, tokenizer: Tokenizer) -> TokenizedText:
    tokens_path, boundaries_path = token_files(text_digest, tokenizer)
    tokens, boundaries = np.memmap(tokens_path, _dtype(tokenizer), "r"), np.memmap(boundaries_path, np.int64, "r")
    if len(tokens) != boundaries[-1]:
        raise ValueError(f"{tokens_path} is damaged")
    return TokenizedText(np.asarray(tokens), np.asarray(boundaries))


def tokenized(corpus: Corpus, tokenizer: Tokenizer) -> TokenizedText:
    with suppress(*_ABSENT_OR_DAMAGED):
        return open_tokens(corpus.digest, tokenizer)
    tokens_path, boundaries_path = token_files(corpus.digest, tokenizer)
    with replacing(boundaries_path) as partial_boundaries, replacing(tokens_path) as partial_tokens:
        _write_tokens(corpus, tokenizer, partial_tokens, partial_boundaries)
    return open_tokens(corpus.digest, tokenizer)


def _dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype(np.uint16 if embedding_rows(tokenizer) <= 2**16 else np.int32)


def _write_tokens(corpus: Corpus, tokenizer: Tokenizer, tokens_path: Path, boundaries_path: Path) -> None:
    tokenizer, dtype = Tokenizer.from_str(tokenizer.to_str()), _dtype(tokenizer)
    tokenizer.encode_special_tokens = True  # "[MASK]" in the text is text
    written = boundary = 0
    with tokens_path.open("wb") as tokens, boundaries_path.open("wb") as boundaries:
        boundaries.write(np.int64(0).tobytes())
        for lines in _batches_of_lines(corpus):
            encodings = tokenizer.encode_batch_fast(lines, add_special_tokens=False)
            for line, encoding in zip(lines, encodings, strict=True):
                tokens.write(np.array(encoding.ids, dtype).tobytes())
                written += len(encoding)
                if line == END_OF_DOCUMENT and written > boundary:
                    boundaries.write(np.int64(boundary := written).tobytes())
    if written == 0:
        raise ValueError("the corpus holds only characters that the tokenizer drops, such as control codes")


def _batches_of_lines(corpus: Corpus) -> Iterator[list[str]]:
    lines, characters = [], 0
    for line in corpus.lines("Tokenizing"):
        lines.append(line)
        characters += len(line) + 64  # even an empty line's encoding takes memory
        if characters >= _CHARACTERS_AT_ONCE:
            yield lines
            lines, characters = [], 0
    yield lines
