"""Reading text files: UTF-8, a paragraph a line, and a blank line between documents."""

import gzip
import hashlib
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

# The tokenizer needs over a hundred bytes for each character of a line.
LONGEST_LINE = 10_000_000
END_OF_DOCUMENT = ""

_UNDECODED = re.compile("[\udc80-\udcff\x00]")
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")


class Corpus:
    """Text files, read afresh at each pass. Making one reads them once, so that any fault shows at the start."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = list(paths)
        for path in self.paths:
            _check_kind(path)
        digest = hashlib.sha256()
        for line in self.lines():
            digest.update(line.encode() + b"\n")
        # Of the text and not of the files, so a BOM or CRLF makes no difference.
        self.digest = digest.hexdigest()

    def lines(self) -> Iterator[str]:
        """Each paragraph, with one END_OF_DOCUMENT after each document."""
        for path in self.paths:
            previous = None
            for line in _read_lines(path):
                if line or previous:
                    yield line
                    previous = line
            if previous is None:
                raise ValueError(f"{path} holds no text")
            if previous:
                yield END_OF_DOCUMENT


def _check_kind(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_file():
        raise ValueError(f"{path} is a folder or a pipe; give the text files themselves")
    if path.name.lower().removesuffix(".gz").endswith(_TABLES):
        raise ValueError(f"{path} is a table, whose markup would be learned too; give its text as a .txt file")


def _read_lines(path: Path) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    # Bad bytes pass as surrogates, since a decoding error would not say which line they are on.
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), start=1):
                if _UNDECODED.search(line):
                    raise ValueError(
                        f"{path}, line {number}, is not UTF-8 text, or holds a NUL; save the file as UTF-8"
                    )
                if len(line.removesuffix("\n")) > LONGEST_LINE:
                    raise ValueError(f"{path}, line {number}, has over {LONGEST_LINE:,} characters; break it up")
                yield line.strip()
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is not a whole gzip file: {error}") from error
