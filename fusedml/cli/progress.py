"""Progress: a bar on a terminal, and about ten lines anywhere."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from fusedml.cli.terminal import console, say
from fusedml.training.report import Record
from fusedml.training.reporter import Reporter


class _TerminalReporter(Reporter):
    def __init__(self, progress: Progress) -> None:
        self._progress, self._bar, self._task = progress, progress.add_task("", visible=False), ""

    def say(self, text: str) -> None:
        say(text)

    def advance(self, task: str, done: int, total: int, description: str | None = None) -> None:
        if task != self._task:
            self._task = task
            self._progress.reset(self._bar, total=total, completed=done)
        self._progress.update(self._bar, completed=done, description=description or task, visible=True)

    def record(self, record: Record, steps: int, milestone: bool) -> None:
        line = f"step {record.step:>{len(str(steps))}}/{steps}  loss {record.loss:.3f}"
        line += f"  {record.tokens_per_second:,.0f} tokens/s"
        self.advance("Training", record.step, steps, line)
        if record.held_out_loss is not None:
            line += f"  held out {record.held_out_loss:.3f}"
        if record.accuracy is not None:
            line += f"  accuracy {record.accuracy:.1%}"
        if milestone:
            say(line)


@contextmanager
def terminal_reporter() -> Iterator[Reporter]:
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(
        *columns,
        TextColumn("left"),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=600,
    ) as progress:
        yield _TerminalReporter(progress)
