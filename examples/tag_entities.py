"""Trains a BiLSTM-CRF on CoNLL files: a word and its BIO tag on each line, and a blank line between sentences.

Usage: python -m examples.tag_entities TRAIN.conll TEST.conll [--torch-lstm]
"""

import re
from itertools import chain, groupby
from pathlib import Path

import torch
import typer
from torch import Tensor

from examples.fit import DEVICE, fit
from examples.words import Vocabulary, padded
from fusedml.cli.terminal import errors_as_one_line
from fusedml.models import LSTMTagger
from fusedml.training.text_files import read_lines

Sentence = list[tuple[str, str]]


def read_conll(path: Path) -> list[Sentence]:
    rows = [(number, re.findall(r"[^ \t\n]+", line)) for number, line in enumerate(read_lines(path, "utf-8"), 1)]
    for number, cells in rows:
        if cells and (len(cells) < 2 or not re.fullmatch("O|[BI]-.+", cells[-1])):
            raise ValueError(f"{path}, line {number}, must have a word first, and last a tag: O, B-kind or I-kind")
    groups = groupby((cells for _, cells in rows), key=lambda cells: bool(cells) and cells[0] != "-DOCSTART-")
    if not (sentences := [[(cells[0], cells[-1]) for cells in group] for is_text, group in groups if is_text]):
        raise ValueError(f"{path} holds no sentences")
    return sentences


def features(word: str) -> list[tuple[str, str]]:
    """Most names are new words, so their shape and ends have to speak for them."""
    shape = "".join("X" if c.isupper() else "x" if c.isalpha() else "0" if c.isdigit() else c for c in word)
    lower = word.lower()
    return [("word", lower), ("shape", re.sub(r"(.)\1+", r"\1\1", shape)), ("start", lower[:3]), ("end", lower[-3:])]


def entities(tags: list[str]) -> set[tuple[int, int, str]]:
    found: list[tuple[int, int, str]] = []
    for index, tag in enumerate(tags):
        if tag.startswith("I-") and found and found[-1][1:] == (index, tag[2:]):
            found[-1] = found[-1][0], index + 1, tag[2:]
        elif tag != "O":
            found.append((index, index + 1, tag[2:]))
    return set(found)


def main(
    train: Path, test: Path, epochs: int = 10, seed: int = 0, torch_lstm: bool = False, plot: Path | None = None
) -> None:
    with errors_as_one_line():
        sentences, test_sentences = read_conll(train), read_conll(test)
    vocabulary = Vocabulary(feature for word, _ in chain(*sentences) for feature in features(word))
    names = sorted({tag for _, tag in chain(*sentences)})
    ids, test_ids = (
        [torch.tensor([vocabulary.ids(features(word)) for word, _ in sentence]) for sentence in part]
        for part in (sentences, test_sentences)
    )
    tags = [torch.tensor([names.index(tag) for _, tag in sentence]) for sentence in sentences]
    torch.manual_seed(seed)
    model = LSTMTagger(len(vocabulary), len(names), 64, 96, dropout=0.5).to(DEVICE)
    if torch_lstm:
        model.lstm.__class__ = torch.nn.LSTM  # type: ignore[assignment]

    def loss(batch: Tensor) -> Tensor:
        return model(*padded(ids, batch), padded(tags, batch)[0])

    def f1() -> float:
        paths = chain(*(model.decode(*padded(test_ids, batch)) for batch in torch.arange(len(test_ids)).split(256)))
        right = total = 0
        for sentence, path in zip(test_sentences, paths, strict=True):
            true, guessed = entities([tag for _, tag in sentence]), entities([names[tag] for tag in path])
            right, total = right + len(true & guessed), total + len(true) + len(guessed)
        return 2 * right / max(total, 1)

    fit(model, loss, len(ids), f1, "test entity F1", epochs=epochs, batch_size=64, lr=1e-2, plot=plot)


if __name__ == "__main__":
    typer.run(main)
