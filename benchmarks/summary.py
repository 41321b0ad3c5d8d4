"""What a results file says, arranged for the tables and plots."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from benchmarks.case import OURS
from benchmarks.results import Row


@dataclass
class CaseResults:
    name: str
    rows: dict[str, dict[str, Row]]  # by size, then by provider
    absent: dict[str, dict[str, str]]  # the reasons, likewise

    @property
    def providers(self) -> list[str]:
        names = {name: None for table in (self.rows, self.absent) for each in table.values() for name in each}
        return sorted(names, key=lambda name: (not name.startswith(OURS), name))

    @property
    def peers(self) -> list[str]:
        return [name for name in self.providers if not name.startswith(OURS)]

    def ratio(self, size: str, peer: str | None = None, figure: str = "median_ms") -> float | None:
        """The peer's figure over ours, so above 1 is in our favour. With no peer named, the best one's."""
        rows = self.rows.get(size, {})
        theirs = [rows[name][figure] for name in ([peer] if peer else self.peers) if name in rows]
        return min(theirs) / rows[OURS][figure] if theirs and OURS in rows and rows[OURS][figure] else None

    def ratios(self, peer: str | None = None, figure: str = "median_ms") -> list[float]:
        return [ratio for size in self.rows if (ratio := self.ratio(size, peer, figure))]

    def mean_ratio(self, peer: str | None = None, figure: str = "median_ms") -> float | None:
        return statistics.geometric_mean(ratios) if (ratios := self.ratios(peer, figure)) else None

    def fastest_peer_rows(self) -> list[Row]:
        """One for each size at which any peer ran."""
        timed = ([rows[name] for name in self.peers if name in rows] for rows in self.rows.values())
        return [min(rows, key=lambda row: row["median_ms"]) for rows in timed if rows]

    def short_label(self, size: str) -> str:
        """The parts of a size that differ within the case."""
        shared = self.shared_label().split()
        return " ".join(part for part in size.split() if part not in shared)

    def shared_label(self) -> str:
        first, *others = (size.split() for size in self.rows | self.absent)
        return " ".join(part for part in first if all(part in other for other in others))


def share_of_limit(row: Row, ceilings: dict[str, float]) -> float:
    floor = max(row["flops"] / ceilings["flops_per_second"], row["bytes"] / ceilings["bytes_per_second"])
    return floor * 1e3 / row.get("replay_ms", row["median_ms"])


def by_case(results: dict[str, Any]) -> list[CaseResults]:
    cases: dict[str, CaseResults] = {}
    for row in results["rows"] + results["absent"]:
        case = cases.setdefault(row["case"], CaseResults(row["case"], defaultdict(dict), defaultdict(dict)))
        if "reason" in row:
            case.absent[row["size"]][row["provider"]] = row["reason"]
        else:
            case.rows[row["size"]][row["provider"]] = row
    return list(cases.values())
