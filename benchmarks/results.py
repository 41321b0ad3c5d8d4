"""The results file of one kind of hardware. Each row is saved as it comes, so short runs add up."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

from fusedml.models.folder import replacing

FOLDER = Path(__file__).with_name("results")
FORMAT = 1

Row = dict[str, Any]


def commit() -> str:
    try:
        command = ["git", "describe", "--always", "--exclude=*"]
        name = subprocess.check_output(command, cwd=FOLDER.parent, text=True, stderr=subprocess.DEVNULL).strip()
        changed = subprocess.call(["git", "diff", "--quiet", "HEAD", "--", "*.py"], cwd=FOLDER.parents[1])
    except (OSError, subprocess.CalledProcessError):
        return "unknown"  # a copy of the tree without git
    return f"{name}-dirty" if changed else name


def read(path: Path) -> dict[str, Any]:
    results = json.loads(path.read_text())
    if results.get("format") != FORMAT:
        raise ValueError(f"{path} is in format {results.get('format')}, not {FORMAT}")
    return results


def _key(row: Row) -> tuple[str, str, str]:
    return row["case"], row["size"], row["provider"]


class ResultsFile:
    def __init__(self, folder: Path, hardware: str, on_gpu: bool, versions: dict[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{re.sub(r'[^a-z0-9]+', '-', hardware.lower()).strip('-')}.json"
        self._heading = {"format": FORMAT, "hardware": hardware, "gpu": hardware if on_gpu else None}
        self._versions = versions

    def load(self) -> dict[str, Any]:
        saved = read(self.path) if self.path.exists() else {"descriptions": {}, "rows": [], "absent": []}
        return saved | self._heading | {"versions": self._versions}

    def update(self, **fields: Any) -> None:
        # A row to a line, so that a diff shows what was measured again.
        lines = [
            f' "{name}": [\n  ' + ",\n  ".join(map(json.dumps, value)) + "\n ]"
            if isinstance(value, list) and value
            else f' "{name}": {json.dumps(value)}'
            for name, value in sorted((self.load() | fields).items(), key=lambda item: isinstance(item[1], list))
        ]
        with replacing(self.path) as partial:
            partial.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    def describe(self, case: str, description: str) -> None:
        self.update(descriptions=self.load()["descriptions"] | {case: description})

    def add(self, row: Row) -> None:
        """A measurement or, with a `reason` in place of its figures, the lack of one."""
        saved = self.load()
        if row.get("reason") == "missing" and any(_key(old) == _key(row) for old in saved["rows"]):
            return  # it was measured when it was installed, and that still stands
        own = "absent" if "reason" in row else "rows"
        tables = {name: {_key(old): old for old in saved[name]} for name in ("rows", "absent")}
        for name, table in tables.items():
            if name == own:
                table[_key(row)] = row
            else:
                table.pop(_key(row), None)
        self.update(**{name: list(table.values()) for name, table in tables.items()})
