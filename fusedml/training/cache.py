"""Vocabularies and tokenized text, kept between runs under names that are digests of what made them.

The cache is outside the model folder, because its tokens give back the text, and model folders get shared.
"""

import hashlib
import os
from array import array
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
_VERSION = 1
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


def trained_tokenizer(corpus: Corpus, vocab_size: int) -> Tokenizer:
    path = cache_folder() / f"{corpus.digest}-{vocab_size}.json"
    with suppress(*_ABSENT_OR_DAMAGED):
        return load_tokenizer(path)
    tokenizer = train_tokenizer(corpus, vocab_size)
    with replacing(path) as partial:
        partial.write_text(tokenizer.to_str(), encoding="utf-8")
    return load_tokenizer(path)


def tokenized(corpus: Corpus, tokenizer: Tokenizer) -> TokenizedText:
    name = hashlib.sha256((corpus.digest + tokenizer.to_str()).encode()).hexdigest()
    tokens_path, boundaries_path = (cache_folder() / f"{name}.{suffix}" for suffix in ("tokens", "npy"))
    dtype = np.dtype(np.uint16 if embedding_rows(tokenizer) <= 2**16 else np.int32)

    with suppress(*_ABSENT_OR_DAMAGED):
        boundaries = np.load(boundaries_path)
        if tokens_path.stat().st_size == boundaries[-1] * dtype.itemsize:
            return TokenizedText(np.memmap(tokens_path, dtype, mode="r"), boundaries)
    with replacing(boundaries_path) as partial_boundaries, replacing(tokens_path) as partial_tokens:
        boundaries = _write_tokens(corpus, tokenizer, partial_tokens, dtype)
        np.save(partial_boundaries, boundaries)
    return TokenizedText(np.memmap(tokens_path, dtype, mode="r"), boundaries)


def _write_tokens(corpus: Corpus, tokenizer: Tokenizer, path: Path, dtype: np.dtype) -> np.ndarray:
    tokenizer = Tokenizer.from_str(tokenizer.to_str())
    tokenizer.encode_special_tokens = True  # "[MASK]" in the text is text
    boundaries, written = array("q", [0]), 0
    with path.open("wb") as file:
        for lines in _batches_of_lines(corpus):
            encodings = tokenizer.encode_batch_fast(lines, add_special_tokens=False)
            for line, encoding in zip(lines, encodings, strict=True):
                file.write(np.array(encoding.ids, dtype).tobytes())
                written += len(encoding)
                if line == END_OF_DOCUMENT and written > boundaries[-1]:
                    boundaries.append(written)
    if written == 0:
        raise ValueError("the corpus holds only characters that the tokenizer drops, such as control codes")
    return np.array(boundaries)


def _batches_of_lines(corpus: Corpus) -> Iterator[list[str]]:
    lines, characters = [], 0
    for line in corpus.lines():
        lines.append(line)
        characters += len(line) + 64  # even an empty line's encoding takes memory
        if characters >= _CHARACTERS_AT_ONCE:
            yield lines
            lines, characters = [], 0
    yield lines
