"""The lines of a text file, plain or gzipped."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

# The tokenizer needs over a hundred bytes for each character of a line.
LONGEST_LINE = 10_000_000

_LINES_BETWEEN_REPORTS = 256
# A decoding error would not say which line it is on, so bad bytes pass as a NUL, which no text holds.
codecs.register_error("fusedml.mark", lambda error: ("\0", error.end))
_UNPAIRED_SURROGATE = re.compile("[\ud800-\udfff]")


def kind_of(path: Path) -> str:
    """The extension in lower case, under any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_file(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file, so it could not be read more than once")


def check_characters(text: str, where: str) -> str:
    if not text.isascii() and _UNPAIRED_SURROGATE.search(text):
        raise ValueError(f"{where} holds half of a surrogate pair, which is not a character")
    return text


def read_lines(path: Path, encoding: str, on_bytes: Callable[[int], None] | None = None) -> Iterator[str]:
    """Each line ends in "\\n", however the file's do. `on_bytes` is told how much of the file has been read."""
    with path.open("rb") as stored:
        content = gzip.GzipFile(fileobj=stored) if path.suffix.lower() == ".gz" else stored
        try:
            file = io.TextIOWrapper(content, encoding, errors="fusedml.mark")
        except LookupError as error:
            raise ValueError(f"--encoding {encoding} is not a text encoding that Python knows") from error
        try:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), start=1):
                if "\0" in line:
                    raise _not_text(f"{path}, line {number},", encoding)
                if len(line.removesuffix("\n")) > LONGEST_LINE:
                    raise ValueError(f"{path}, line {number}, has over {LONGEST_LINE:,} characters; break it up")
                if on_bytes is not None and number % _LINES_BETWEEN_REPORTS == 1:
                    on_bytes(stored.tell())
                yield line.removeprefix("\ufeff")  # on any line, as joining files leaves their BOMs in
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is not a whole gzip file: {error}") from error
        except UnicodeError as error:  # UTF-16 with no BOM
            raise _not_text(f"{path}, line 1,", encoding) from error


def _not_text(where: str, encoding: str) -> ValueError:
    return ValueError(f"{where} is not {encoding.upper()} text, or holds a NUL; name its encoding with --encoding")
