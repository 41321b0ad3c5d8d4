"""The rows of a table: CSV or TSV as spreadsheets save it, or JSON Lines. Names match in any letter case."""

import csv
import json
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from fusedml.training import text_files

KINDS = (".csv", ".tsv", ".jsonl")

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # for a table of one column; no text holds it
_MOST_LINES_ABOVE_HEADER = 100
_HOW_TO_QUOTE = "put quotes around that cell, and double those within it"


class Row(NamedTuple):
    path: Path
    line: int
    cells: dict[str, Any]  # by folded name

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line},"

    def text(self, name: str, flag: str) -> str:
        """A cell without the spaces around it. JSON's null is empty, and its numbers are written out."""
        if folded(name) not in self.cells:
            raise ValueError(f"{self.where} has no {name!r} among {_listed(self.cells)}; choose one with {flag}")
        value = self.cells[folded(name)]
        if isinstance(value, (list, dict)):
            raise ValueError(f"{self.where} has a JSON {type(value).__name__} as its {name!r}, and not text")
        text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
        return text_files.check_characters(text, self.where).strip()


def folded(name: str) -> str:
    return name.strip().casefold()


def read_rows(
    path: Path, encoding: str, text_field: str, on_bytes: Callable[[int], None] | None = None
) -> Iterator[Row]:
    """Leaves out empty rows. The header is the first row with `text_field`, and only titles may stand above it."""
    lines = text_files.read_lines(path, encoding, on_bytes)
    return _json_rows(path, lines) if text_files.kind_of(path) == ".jsonl" else _separated_rows(path, lines, text_field)


def _json_rows(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            content = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}, is not valid JSON: {getattr(error, 'msg', error)}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path}, line {number}, must hold a JSON object")
        # A name that is in lower case already wins over one that only folds to it.
        names = sorted(content, key=lambda name: name == folded(name))
        yield Row(path, number, {folded(name): content[name] for name in names})


def _separated_rows(path: Path, lines: Iterator[str], text_field: str) -> Iterator[Row]:
    csv.field_size_limit(text_files.LONGEST_LINE)
    top = list(islice(lines, _MOST_LINES_ABOVE_HEADER + 1))
    if not any(map(str.strip, top)):
        return
    above, separator, names = _find_header(path, top, text_field)
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path}, line {above}, has two columns called {repeated[0]!r}")

    reader, line = csv.reader(chain(top[above:], lines), strict=True, **_dialect(separator)), above + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(names) :])):
                raise ValueError(
                    f"{path}, line {line}, has {len(cells)} cells and its header has {len(names)}: "
                    f"put quotes around text that holds {separator!r}"
                )
            if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise ValueError(f"{path}, line {line}, opens a quote that takes in the rows after it: {_HOW_TO_QUOTE}")
            if sorted(map(folded, cells[: len(names)])) == sorted(names):  # joining two files leaves a header in
                names = list(map(folded, cells[: len(names)]))
            elif any(map(str.strip, cells)):
                if folded(text_field) in names[len(cells) :]:
                    raise ValueError(
                        f"{path}, line {line}, ends before its {text_field!r} column: separate its cells with "
                        f"{separator!r}, and put quotes around text that has a line break"
                    )
                cells += [""] * (len(names) - len(cells))
                yield Row(path, line, {name: cell for name, cell in zip(names, cells, strict=False) if name})
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}, has a quote that is not closed at the end of its cell ({error}): {_HOW_TO_QUOTE}"
        ) from error


def _find_header(path: Path, top: list[str], text_field: str) -> tuple[int, str, list[str]]:
    """The header's last line, the separator, and the folded names."""
    separators = sorted(_SEPARATORS, key=lambda each: (each == "\t") != (text_files.kind_of(path) == ".tsv"))
    if headers := [header for each in separators if (header := _header_with(each, top, text_field))]:
        return min(headers, key=lambda header: header[0])
    rows = [
        (number, max((next(csv.reader([line], delimiter=each)) for each in separators), key=len))
        for number, line in enumerate(top, start=1)
        if line.strip()
    ]
    number, names = next((row for row in rows[:2] if len(row[1]) > 1), rows[0])  # which passes over a title
    raise ValueError(
        f"{path}, line {number}, has no column {text_field!r} among {_listed(names)}; choose one with --text-field, "
        "or delete that line if it is a title"
    )


def _header_with(separator: str, top: list[str], text_field: str) -> tuple[int, str, list[str]] | None:
    reader = csv.reader(top, **_dialect(separator))
    for cells in reader:
        names = list(map(folded, cells))
        if folded(text_field) in names:
            while not names[-1]:
                names.pop()
            return reader.line_num, separator if len(cells) > 1 else _NO_SEPARATOR, names
        if sum(map(bool, names)) > 1:  # too wide for a title
            break
    return None


def _dialect(separator: str) -> dict[str, Any]:
    return {"delimiter": separator, "skipinitialspace": True}


def _listed(names: Any) -> str:
    return ", ".join(repr(name[:40]) for name in islice(names, 12)) or "none"
