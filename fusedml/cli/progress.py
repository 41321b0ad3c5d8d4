"""Training progress: a bar on a terminal, and a line for each evaluation anywhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fusedml.cli.terminal import console, say

if TYPE_CHECKING:
    from fusedml.training.report import Record


@contextmanager
def training_progress(steps: int) -> Iterator[Callable[["Record"], None]]:
    columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
    progress = Progress(
        *columns,
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=600,
    )
    task = progress.add_task("", total=steps, visible=False)

    def show(record: "Record") -> None:
        figures = f"loss {record.loss:.3f}  {record.tokens_per_second:,.0f} tokens/s"
        progress.update(task, completed=record.step, description=figures, visible=True)
        if record.held_out_loss is not None:
            say(f"step {record.step:>{len(str(steps))}}/{steps}  {figures}  held out {record.held_out_loss:.3f}")

    with progress:
        yield show
