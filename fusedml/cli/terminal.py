"""Printing. File names and tokens come from users, so nothing printed is read as markup or as an escape code."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import typer
from rich.console import Console

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def _inert(text: str) -> str:
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return text.encode(console.encoding, "backslashreplace").decode(console.encoding)


def say(text: str) -> None:
    console.print(_inert(text))


def format_guesses(guesses: Iterable[tuple[str, float]]) -> str:
    return "  ".join(f"{token} {probability:.1%}" for token, probability in guesses)


@contextmanager
def errors_as_one_line() -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, OSError, FloatingPointError, NotImplementedError) as error:
        typer.echo(f"error: {_inert(str(error))}", err=True)
        raise typer.Exit(1) from error
