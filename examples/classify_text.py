"""Trains an LSTM classifier on a table with a `text` column and a column of labels.

Usage: python -m examples.classify_text TRAIN.csv TEST.csv [--label-field label] [--torch-lstm]
"""

import re
from itertools import chain
from pathlib import Path

import torch
import typer
from torch import Tensor

from examples.fit import DEVICE, fit
from examples.words import Vocabulary, padded
from fusedml import functional
from fusedml.cli.terminal import errors_as_one_line
from fusedml.models import LSTMClassifier
from fusedml.training.tables import read_rows


def read_table(path: Path, label_field: str) -> tuple[list[list[str]], list[str]]:
    rows = list(read_rows(path, "utf-8", "text"))
    if not rows:
        raise ValueError(f"{path} holds no rows")
    texts = [re.findall(r"\w+|\S", row.text("text", "another header").lower()) or [""] for row in rows]
    return texts, [row.text(label_field, "--label-field") for row in rows]


def main(
    train: Path,
    test: Path,
    label_field: str = "label",
    epochs: int = 6,
    seed: int = 0,
    torch_lstm: bool = False,
    plot: Path | None = None,
) -> None:
    with errors_as_one_line():
        (texts, names), (test_texts, test_names) = read_table(train, label_field), read_table(test, label_field)
    vocabulary, classes = Vocabulary(chain(*texts)), {name: index for index, name in enumerate(sorted(set(names)))}
    ids, test_ids = ([torch.tensor(vocabulary.ids(text)) for text in part] for part in (texts, test_texts))
    labels, test_labels = (torch.tensor([classes.get(name, -1) for name in part]) for part in (names, test_names))
    torch.manual_seed(seed)
    model = LSTMClassifier(len(vocabulary), len(classes)).to(DEVICE)
    if torch_lstm:
        model.lstm.__class__ = torch.nn.LSTM  # type: ignore[assignment]

    def loss(batch: Tensor) -> Tensor:
        return functional.cross_entropy(model(*padded(ids, batch)), labels[batch].to(DEVICE))

    def accuracy() -> float:
        guesses = [model(*padded(test_ids, batch)).argmax(1) for batch in torch.arange(len(test_ids)).split(256)]
        return (torch.cat(guesses).cpu() == test_labels).float().mean().item()

    fit(model, loss, len(ids), accuracy, "test accuracy", epochs=epochs, batch_size=64, lr=1e-2, plot=plot)


if __name__ == "__main__":
    typer.run(main)
