"""How a run tells whoever started it what is happening."""

from fusedml.training.report import Record


class Reporter:
    """Says nothing. The command line has a subclass that does."""

    def say(self, text: str) -> None:
        pass

    def advance(self, task: str, done: int, total: int) -> None:
        pass

    def record(self, record: Record, steps: int, milestone: bool) -> None:
        pass
