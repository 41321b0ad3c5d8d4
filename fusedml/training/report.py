"""A run's record: metrics.jsonl, and a plot of it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from fusedml.models.folder import replacing

RUN, METRICS, PLOT = "run.json", "metrics.jsonl", "loss.png"


@dataclass
class Record:
    """One line of metrics.jsonl. Losses are in nats for each target."""

    step: int
    loss: float  # the mean since the previous line
    lr: float
    tokens: int  # so far, without padding
    tokens_per_second: float
    held_out_loss: float | None = None
    unigram_loss: float | None = None
    next_sentence_loss: float | None = None
    accuracy: float | None = None

    def to_json(self) -> str:
        return json.dumps({name: value for name, value in asdict(self).items() if value is not None})


def plot_losses(records: list[Record], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and needed only at the end

    evaluated = [record for record in records if record.held_out_loss is not None]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([r.step for r in records], [r.loss for r in records], linewidth=1, label="training")
    if evaluated:
        axes.plot(*zip(*((r.step, r.held_out_loss) for r in evaluated), strict=True), "o-", label="held out")
    if evaluated and evaluated[-1].unigram_loss is not None:
        axes.axhline(evaluated[-1].unigram_loss, color="grey", linestyle="--", label="unigram baseline, held out")
    axes.set(xlabel="step", ylabel="loss (nats)")
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(path) as partial:
        figure.savefig(partial, dpi=130)
