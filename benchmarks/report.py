"""Writes docs/benchmarks.md, its plots and the README's headline table, from the results files alone."""

import argparse
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import plots, results
from benchmarks.case import OURS
from benchmarks.summary import CaseResults, by_case, share_of_limit

_HEADLINE = re.compile(r"(?<=<!-- headline -->\n).*?(?=<!-- /headline -->)", re.DOTALL)
_NO_GPU = "**GPU figures have not been measured yet.** `make bench report` on a GPU adds them."
_INTRODUCTION = """# Benchmarks

Written by `make report` from `benchmarks/results/`. [Benchmarking](benchmarking.md) gives the commands, the
peers and the method. A ratio is the peer's figure over ours, so above 1 is in our favour."""


def _table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _ratio(value: float | None, losing: str = "slower") -> str:
    if value is None:
        return "not measured"
    return f"{value:.2f}x" if round(value, 2) >= 1 else f"**{value:.2f}x, {losing}**"


def _headline(cases: list[CaseResults], on_gpu: bool) -> str:
    def line(case: CaseResults) -> list[str]:
        peers = sorted({row["provider"] for row in case.fastest_peer_rows()})
        speed, cells = case.mean_ratio(), [f"`{case.name}`", ", ".join(peers)]
        cells += [_ratio(speed), _ratio(min(case.ratios())), _ratio(case.mean_ratio(figure="peak_mib"), "we use more")]
        if on_gpu:
            target = next(rows[OURS]["target"] for rows in case.rows.values() if OURS in rows)
            cells.append(f"{target}x, {'met' if speed and speed >= target else '**missed**'}")
        return cells

    headings = ["case", "fastest peer", "speed over it", "at the worst size", "the leanest peer's memory over ours"]
    return _table(headings + ["target on an H100"] * on_gpu, (line(case) for case in cases if case.ratios()))


def _case_table(case: CaseResults, ceilings: dict[str, float]) -> str:
    lines = []
    for size in case.rows | case.absent:
        for provider in case.providers:
            line = {"size": case.short_label(size), "provider": provider}
            if row := case.rows.get(size, {}).get(provider):
                ratio = case.ratio(size, provider) if provider in case.peers else None
                line |= {
                    "ms": f"{row['median_ms']:g}",
                    "ms in a graph": f"{row['replay_ms']:g}" if "replay_ms" in row else "",
                    "our speed over it": _ratio(ratio) if ratio else "",
                    "peak MiB": "" if row["peak_mib"] is None else f"{row['peak_mib']:,.1f}",
                    "share of limit": f"{share_of_limit(row, ceilings):.0%}",
                    "warm-up s": f"{row['warm_up_s']:.1f}",
                }
                lines.append(line)
            elif reason := case.absent.get(size, {}).get(provider):
                lines.append(line | {"ms": reason})
    headings = [heading for heading in max(lines, key=len) if any(line.get(heading) for line in lines)]
    return _table(headings, ([line.get(heading, "") for heading in headings] for line in lines))


def _hardware_section(name: str, saved: dict[str, Any], images: Path) -> Iterator[str]:
    cases, ceilings, hardware = by_case(saved), saved["ceilings"], saved["hardware"]
    commits = ", ".join(sorted({f"`{row['commit']}`" for row in saved["rows"]}))
    yield f"## {hardware}"
    yield (
        f"In {'bfloat16' if saved['gpu'] else 'float32, on the plain PyTorch path'}, with "
        f"{', '.join(f'{package} {version}' for package, version in saved['versions'].items())}, at {commits}. "
        f"Measured limits: {ceilings['flops_per_second'] / 1e12:.3g} TFLOP/s and "
        f"{ceilings['bytes_per_second'] / 1e9:,.0f} GB/s. Ratios here are geometric means over sizes."
    )
    yield _headline(cases, bool(saved["gpu"]))

    paths = {plot: images / f"{name}-{plot}.png" for plot in ("speed", "memory", "limit")}
    plots.plot_ratios(cases, "median_ms", f"Speed over each peer: {hardware}", "its time over ours", paths["speed"])
    plots.plot_ratios(cases, "peak_mib", f"Memory saved: {hardware}", "its peak memory over ours", paths["memory"])
    plots.plot_share_of_limit(cases, ceilings, f"Share of the hardware's limit: {hardware}", paths["limit"])
    yield from (f"![{plot}]({images.name}/{path.name})" for plot, path in paths.items())

    for case in cases:
        yield f"### {case.name}"
        yield saved["descriptions"][case.name] + (f" `{shared}`" if (shared := case.shared_label()) else "")
        yield _case_table(case, ceilings)


def write_report(folder: Path, project: Path) -> None:
    every = {path.stem: saved for path in sorted(folder.glob("*.json")) if (saved := results.read(path))["rows"]}
    every = dict(sorted(every.items(), key=lambda item: not item[1]["gpu"]))
    on_gpus = [saved for saved in every.values() if saved["gpu"]]
    notice = [] if on_gpus else [_NO_GPU]

    images = project / "docs" / "plots"
    images.mkdir(parents=True, exist_ok=True)
    sections = [part for name, saved in every.items() for part in _hardware_section(name, saved, images)]
    (project / "docs" / "benchmarks.md").write_text("\n\n".join([_INTRODUCTION, *notice, *sections]) + "\n")

    headlines = [
        f"On {saved['hardware']}:\n\n{_headline(by_case(saved), bool(saved['gpu']))}"
        for saved in on_gpus or every.values()
    ]
    readme = project / "README.md"
    text, found = _HEADLINE.subn(lambda _: "\n\n".join(notice + headlines) + "\n", readme.read_text())
    if not found:
        raise SystemExit(f"{readme} has no <!-- headline --> and <!-- /headline --> lines to put the table between")
    readme.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=results.FOLDER, help="the folder of results files")
    options = parser.parse_args()
    if not any(options.results.glob("*.json")):
        parser.error(f"{options.results} holds no results: run `make bench` first")
    write_report(options.results, Path(__file__).parents[1])
    print("Wrote docs/benchmarks.md, docs/plots/ and the table in README.md")


if __name__ == "__main__":
    main()
