"""The report's three plots. Each has a bar for the mean over sizes, and a dot for each size."""

import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from benchmarks.case import OURS
from benchmarks.summary import CaseResults, share_of_limit

_AHEAD, _BEHIND, _PEER = "#2a7ab9", "#d1495b", "#a9a9a9"


def _rows_figure(labels: list[str], title: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(8.5, 1.5 + 0.27 * len(labels)), layout="constrained")
    figure.suptitle(title, fontsize=11)
    figure.supxlabel("Bars and figures are geometric means over sizes. Dots are sizes.", fontsize=8)
    axes = figure.subplots()
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.grid(axis="x", alpha=0.3)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _draw_row(axes: Axes, y: int, values: list[float], origin: float, colour: str, form: str) -> None:
    mean = statistics.geometric_mean(values)
    axes.barh(y, mean - origin, 0.7, left=origin, color=colour)
    axes.plot(values, [y] * len(values), "k.", markersize=3)
    axes.annotate(
        form.format(mean), (max(*values, origin), y), (5, 0), textcoords="offset points", va="center", fontsize=8
    )


def plot_ratios(cases: list[CaseResults], figure_name: str, title: str, meaning: str, path: Path) -> None:
    rows = {
        f"{case.name}: {peer}": ratios
        for case in cases
        for peer in case.peers
        if (ratios := case.ratios(peer, figure_name))
    }
    figure, axes = _rows_figure(list(rows), title)
    for y, ratios in enumerate(rows.values()):
        _draw_row(axes, y, ratios, 1, _AHEAD if statistics.geometric_mean(ratios) >= 1 else _BEHIND, "{:.2f}x")
    every = [1, *(ratio for ratios in rows.values() for ratio in ratios)]
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(every) / 1.5, max(every) * 1.6), xlabel=meaning)
    axes.xaxis.set(
        major_locator=LogLocator(2),
        major_formatter=FuncFormatter(lambda value, _: f"{value:g}x"),
        minor_formatter=NullFormatter(),
    )
    figure.savefig(path, dpi=110)


def plot_share_of_limit(cases: list[CaseResults], ceilings: dict[str, float], title: str, path: Path) -> None:
    rows = {
        (case.name, provider): [share_of_limit(row, ceilings) for row in measured]
        for case in cases
        for provider, measured in (
            (OURS, [each[OURS] for each in case.rows.values() if OURS in each]),
            ("the fastest peer", case.fastest_peer_rows()),
        )
        if measured
    }
    figure, axes = _rows_figure([f"{case}: {provider}" for case, provider in rows], title)
    for y, ((_, provider), shares) in enumerate(rows.items()):
        _draw_row(axes, y, shares, 0, _AHEAD if provider == OURS else _PEER, "{:.0%}")
    largest = max((share for shares in rows.values() for share in shares), default=1)
    axes.set(xlim=(0, max(1, largest * 1.1)), xlabel="the time that its FLOPs or bytes need, over the time taken")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.savefig(path, dpi=110)
