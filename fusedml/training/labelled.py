"""A table of texts, or of pairs of texts, with a label on each row."""

import hashlib
import re
from array import array
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from fusedml.training import tables, text_files
from fusedml.training.framing import PAIR_FRAME, SINGLE_FRAME
from fusedml.training.split import Spans

_MOST_LABELS = 10_000
_FEWEST_ROWS_TO_DOUBT_A_COLUMN = 20
_ROWS_AT_ONCE = 256
# No token is longer than a word can be, so what is cut here would be truncated anyway, unless it is nearly all spaces.
_CHARACTERS_FOR_EACH_TOKEN = 128


class Columns(NamedTuple):
    text: str
    pair: str | None
    label: str | None  # None for "label", or else the only other column


class Labelled(NamedTuple):
    tokens: np.ndarray
    first: Spans
    second: Spans  # of no tokens if there are no pairs
    labels: np.ndarray
    names: list[str]
    truncated: int

    @property
    def digest(self) -> str:
        parts = self.tokens, self.first.lengths, self.second.lengths, self.labels, np.array(self.names)
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


def read_labelled(
    path: Path, encoding: str, columns: Columns, tokenizer: Tokenizer, seq_len: int, names: list[str] | None = None
) -> Labelled:
    """Given `names`, no other label may occur."""
    text_files.check_file(path)
    if text_files.kind_of(path) not in tables.KINDS:
        raise ValueError(f"{path} must be a table, with a name that ends in one of {', '.join(tables.KINDS)}")
    room = seq_len - (PAIR_FRAME if columns.pair else SINGLE_FRAME)
    found = {name: index for index, name in enumerate(names or ())}
    rows = _examples(path, encoding, columns, found, may_add=names is None, longest=_CHARACTERS_FOR_EACH_TOKEN * room)

    tokens, lengths, labels, truncated = array("i"), array("q"), array("q"), 0
    while chunk := list(islice(rows, _ROWS_AT_ONCE)):
        encoded = tokenizer.encode_batch([text for texts, _ in chunk for text in texts], add_special_tokens=False)
        for first_side, second_side, (_, label) in zip(encoded[::2], encoded[1::2], chunk, strict=True):
            kept = _longest_first(len(first_side), len(second_side), room)
            tokens.extend(first_side.ids[: kept[0]] + second_side.ids[: kept[1]])
            lengths.extend(kept)
            labels.append(label)
            truncated += len(first_side) + len(second_side) > room
    if not tokens:
        raise ValueError(f"{path} holds no rows of text")
    if not (names or columns.label) and len(labels) >= _FEWEST_ROWS_TO_DOUBT_A_COLUMN and 2 * len(found) > len(labels):
        raise ValueError(
            f"most rows of {path} have a label of their own, such as {next(iter(found))[:80]!r}; "
            "name the column of labels with --label-field"
        )

    ordered = names or _in_order(list(found), path)
    renumbered = np.argsort([found[name] for name in ordered])[np.array(labels)]
    spans = Spans(np.cumsum(lengths) - lengths, np.array(lengths))
    first, second = spans.take(slice(0, None, 2)), spans.take(slice(1, None, 2))
    return Labelled(np.array(tokens), first, second, renumbered, ordered, truncated)


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that the tokenizer's truncation keeps. That also pairs up every piece cut off, which is quadratic."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def _examples(
    path: Path, encoding: str, columns: Columns, found: dict[str, int], may_add: bool, longest: int
) -> Iterator[tuple[tuple[str, str], int]]:
    for row in tables.read_rows(path, encoding, columns.text):
        columns = columns if columns.label else columns._replace(label=_label_column(row, columns))
        cells = []
        for name, flag in zip(columns, ("--text-field", "--pair-field", "--label-field"), strict=True):
            if name is not None:
                cells.append(row.text(name, flag))
                if not cells[-1]:
                    raise ValueError(f"{row.where} has nothing in its {name!r}; fill it in or delete the row")
        *texts, label = cells
        if label not in found and not may_add:
            raise ValueError(f"{row.where} has the label {label[:80]!r}, which no training row has")
        if label not in found and len(found) == _MOST_LABELS:
            raise ValueError(f"{path} has over {_MOST_LABELS:,} different labels; is --label-field the right column?")
        yield (texts[0][:longest], texts[1][:longest] if columns.pair else ""), found.setdefault(label, len(found))


def _label_column(row: tables.Row, columns: Columns) -> str:
    others = [name for name in row.cells if name not in {tables.folded(each) for each in columns if each}]
    return others[0] if len(others) == 1 else "label"


def _in_order(names: list[str], path: Path) -> list[str]:
    """Numbers go by their values, so that label 10 gets index 10."""
    if len(names) < 2:
        raise ValueError(f"every row of {path} has the label {names[0][:80]!r}, and a classifier needs at least two")
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(re.sub(r"^(-?\d+)\.0+$", r"\1", name.casefold()), name)) != name:
            raise ValueError(
                f"{path} has the labels {other!r} and {name!r}, which differ only in form; use one of them"
            )
    return sorted(sorted(names), key=Decimal) if all(map(str.isdecimal, names)) else sorted(names)
