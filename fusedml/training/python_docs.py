"""English that every Python has: the language's help topics, and its standard library's docstrings."""

import ast
import platform
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from fusedml.models.folder import replacing

_NOT_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def python_docs(cache: Path) -> Path:
    """A corpus file of this Python's documentation, written at the first call."""
    path = cache / f"python-{platform.python_version()}-docs.txt"
    if not path.exists():
        seen: set[str] = set()  # topics repeat each other, which would put training text among the held-out
        with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="replace") as file:
            for text in (*topics.values(), *_docstrings_by_module()):
                for paragraph in _prose(text):
                    if paragraph not in seen:
                        seen.add(paragraph)
                        print(paragraph, file=file)
                print(file=file)
    return path


def _docstrings_by_module() -> Iterator[str]:
    """Parsed and not imported, since importing some modules opens windows or prints."""
    for path in _source_files(Path(sysconfig.get_path("stdlib"))):
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
        yield "\n\n".join(_docstrings(tree))


def _source_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py":
            yield path
        elif path.name not in _NOT_PROSE and (path / "__init__.py").is_file():
            yield from _source_files(path)


def _docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DOCUMENTED):
        yield ast.get_docstring(node) or ""
        for child in node.body:
            yield from _docstrings(child)


def _prose(text: str) -> Iterator[str]:
    """The paragraphs that are mostly words, which leaves out tables, grammars and examples."""
    for block in re.split(r"\n\s*\n", text):
        paragraph = " ".join(block.split())
        wordy = sum(character.isalpha() or character == " " for character in paragraph)
        if paragraph.isprintable() and ">>>" not in paragraph and wordy > 0.85 * len(paragraph):
            yield paragraph
