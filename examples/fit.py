"""The training loop that the examples share: AdamW on a one-cycle schedule, with a progress bar and a plot."""

from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.progress import track
from torch import Tensor, nn

from fusedml import optim

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fit(
    model: nn.Module,
    loss: Callable[[Tensor], Tensor],
    examples: int,
    score: Callable[[], float],
    score_name: str,
    *,
    epochs: int,
    batch_size: int,
    lr: float,
    plot: Path | None = None,
) -> float:
    """`loss` takes the indices of a batch's examples. Returns the score after the last epoch."""
    if plot is not None:
        plot.parent.mkdir(parents=True, exist_ok=True)
    optimizer = optim.AdamW(model.parameters(), lr, max_grad_norm=5.0)
    batches = -(-examples // batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, epochs * batches + 2, pct_start=0.2)
    losses, scores = [], []
    for epoch in range(1, epochs + 1):
        model.train()
        total = torch.zeros((), device=DEVICE)
        for batch in track(torch.randperm(examples).tensor_split(batches), f"epoch {epoch}", transient=True):
            value = loss(batch)
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            total += value.detach()
        model.eval()
        with torch.no_grad():
            scores.append(score())
        losses.append(total.item() / batches)
        print(f"epoch {epoch}/{epochs}  training loss {losses[-1]:.3f}  {score_name} {scores[-1]:.1%}")
    if plot is not None:
        _plot({"training loss": losses, score_name: scores}, plot)
    return scores[-1]


def _plot(curves: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, (name, values) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        axes.plot(range(1, len(values) + 1), values, "o-")
        axes.set(xlabel="epoch", title=name)
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=130)
    print(f"Wrote {path}")
