"""What the two training commands share: some flags, their surroundings, and their last words."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from fusedml.cli.terminal import errors_as_one_line, say

if TYPE_CHECKING:
    from fusedml.training.loop import Outcome
    from fusedml.training.ranks import Ranks
    from fusedml.training.reporter import Reporter


def option(text: str, default: str) -> Any:
    return Option(help=f"{text}  [default: {default}]")


Out = Annotated[Path, Option(help="The model folder to write.", metavar="DIR")]
TextField = Annotated[str, Option(help="The column or JSON field that holds the text.")]
Encoding = Annotated[str, Option(help="Of the files, such as cp1252, gb18030 or utf-16.")]
LearningRate = Annotated[float | None, option("The peak learning rate.", "by the model's size")]
Seed = Annotated[int, Option(help="Seeds the weights, the order and the masks.")]
Precision = Annotated[str | None, option("float32, bfloat16 or float16.", "CPU float32, GPU bfloat16")]
GradAccum = Annotated[int, Option(help="Parts that each process takes its share of a batch in, to save memory.")]
SaveEvery = Annotated[int | None, option("Steps between checkpoints.", "every 5 minutes")]
MaxMinutes = Annotated[float | None, Option(help="Stop after this long, with a model and a checkpoint.")]
Resume = Annotated[bool, Option("--resume", help="Go on with the run in DIR, if there is one.")]
BackendName = Annotated[str | None, option("triton or reference.", "CPU reference, GPU triton")]


@contextmanager
def training_run(backend: Any, size_flag: str) -> Iterator[tuple["Ranks", "Reporter"]]:
    from fusedml.backend import use_backend
    from fusedml.cli.progress import terminal_reporter
    from fusedml.training.ranks import joined
    from fusedml.training.reporter import Reporter

    with errors_as_one_line(), _failures_explained(size_flag), ExitStack() as stack:
        if backend is not None:
            stack.enter_context(use_backend(backend))
        ranks = stack.enter_context(joined())
        yield ranks, stack.enter_context(terminal_reporter()) if ranks.leads else Reporter()


@contextmanager
def _failures_explained(size_flag: str) -> Iterator[None]:
    """By their words, since the CPU's allocator, cuBLAS's and gloo have no error types of their own."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = "out of memory", "allocate memory", "ALLOC_FAILED"
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise ValueError(f"out of memory: lower {size_flag}, or keep it and raise --grad-accum") from error
        if "RANK" in os.environ and "Connection" in str(error):
            raise OSError(
                f"process {os.environ['RANK']} has lost the others; see their output for the cause"
            ) from error
        raise


def conclude(outcome: "Outcome", out: Path, leads: bool) -> None:
    if leads and outcome.last is None and outcome.step == outcome.steps:
        say(f"The run in {out} has already finished")
    elif leads:
        say(f"Saved {'a checkpoint' if outcome.signal else 'the model, metrics.jsonl and loss.png'} in {out}")
        if outcome.step < outcome.steps:
            say(f"Stopped after step {outcome.step:,} of {outcome.steps:,}. To go on, run this again with --resume")
    if outcome.signal:
        raise typer.Exit(128 + outcome.signal)
