"""A corpus: text files with a blank line between documents, and tables with a document in each row."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fusedml.training import tables, text_files
from fusedml.training.report import METRICS, RUN
from fusedml.training.reporter import Reporter

END_OF_DOCUMENT = ""

_KINDS_IN_FOLDERS = (".txt", *tables.KINDS)
_OTHER_TABLES = (".json", ".parquet", ".xlsx")
_ARCHIVES = (".bz2", ".xz", ".zst", ".zip", ".7z", ".tar", ".tgz")


class Corpus:
    """Read afresh at each pass. Making one reads it once, so that any fault shows at the start."""

    def __init__(
        self,
        paths: Sequence[Path],
        text_field: str = "text",
        encoding: str = "utf-8",
        reporter: Reporter | None = None,
        without: Path | None = None,
    ) -> None:
        """`without` is a folder whose files are not text to learn from, even if it lies within one of `paths`."""
        self.text_field, self.encoding, self.reporter = text_field, encoding, reporter or Reporter()
        self._sources = [(path, self._files_in(path, without)) for path in paths]
        digest, self.characters = hashlib.sha256(), 0
        for line in self.lines("Reading"):
            digest.update(line.encode() + b"\n")
            self.characters += len(line)
        # Of the text and not of the files, so a BOM or CRLF makes no difference.
        self.digest = digest.hexdigest()

    def lines(self, task: str = "") -> Iterator[str]:
        """Each paragraph, with one END_OF_DOCUMENT after each document. `task` names the progress bar."""
        total, done = sum(file.stat().st_size for _, files in self._sources for file in files), 0

        def on_bytes(read: int) -> None:
            self.reporter.advance(task, done + read, total)

        for source, files in self._sources:
            previous = None
            for file in files:
                for line in self._paragraphs(file, on_bytes):
                    if line or previous:
                        yield line
                        previous = line
                done += file.stat().st_size
            if previous is None:
                raise ValueError(f"{source} holds no text")

    def _paragraphs(self, path: Path, on_bytes: Callable[[int], None]) -> Iterator[str]:
        if text_files.kind_of(path) not in tables.KINDS:
            yield from map(str.strip, text_files.read_lines(path, self.encoding, on_bytes))
            yield END_OF_DOCUMENT
            return
        for row in tables.read_rows(path, self.encoding, self.text_field, on_bytes):
            yield from filter(None, map(str.strip, row.text(self.text_field, "--text-field").splitlines()))
            yield END_OF_DOCUMENT

    def _files_in(self, path: Path, without: Path | None) -> list[Path]:
        if not path.is_dir():
            text_files.check_file(path)
            if text_files.kind_of(path) in _OTHER_TABLES:
                raise ValueError(f"{path} is a kind of table that is not read; save it as .jsonl or .csv")
            if text_files.kind_of(path) in _ARCHIVES:
                raise ValueError(f"{path} is an archive, and only a single gzipped file is read; unpack it first")
            return [path]
        if without is not None and without.resolve() == path.resolve():
            raise ValueError(f"--out {without} is the corpus's own folder; choose another, or one within it")
        found = sorted(_visible_files(path, without and without.resolve()), key=lambda file: (str(file).lower(), file))
        files = [file for file in found if text_files.kind_of(file) in _KINDS_IN_FOLDERS]
        if not files:
            raise ValueError(f"{path} has no {', '.join(_KINDS_IN_FOLDERS)} files")
        if others := sorted(set(found) - set(files)):
            self.reporter.say(f"Leaving out {len(others):,} file(s) of other kinds, such as {others[0]}")
        for file in files:
            text_files.check_file(file)
        return files


def _visible_files(folder: Path, without: Path | None) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    seen = {folder.resolve(), without}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if RUN in names and METRICS in names:  # an earlier run's output
            folders.clear()
            continue
        kept = []
        for name in sorted(folders):
            if not name.startswith(".") and (place := Path(parent, name).resolve()) not in seen:
                seen.add(place)
                kept.append(name)
        folders[:] = kept
        yield from (Path(parent, name) for name in names if not name.startswith("."))
