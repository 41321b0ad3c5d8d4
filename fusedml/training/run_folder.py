"""The files that keep a run safe from interruption: its settings, its metrics and its latest checkpoint.

A checkpoint is written under a hidden name and then renamed, and the one before it goes only after that. So whenever
the process dies or the disk fills, the newest one that has its own name is whole.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor

from fusedml.models import folder
from fusedml.training import vocabulary
from fusedml.training.cache import cache_folder
from fusedml.training.report import METRICS, PLOT, RUN, Record

CHECKPOINTS = "checkpoints"
FORMAT_VERSION = 1

_TENSORS, _PROGRESS = "state.safetensors", "progress.json"
_FILES = folder.WEIGHTS, folder.CONFIG, vocabulary.TOKENIZER, vocabulary.TOKENIZER_CONFIG, METRICS, PLOT, CHECKPOINTS


@dataclass
class Progress:
    step: int = 0
    reported_step: int = 0
    examples: int = 0
    tokens: int = 0


class RunFolder:
    def __init__(self, path: Path, resume: bool) -> None:
        """Refuses a folder that cannot take this run, and writes nothing."""
        self.path, self._resume = path, resume
        self.records: list[Record] = []
        self._earlier = self._earlier_run()

    def has_finished(self, settings: dict[str, Any]) -> bool:
        """Refuses other settings than the folder's run has. A key that is a flag has its value shown."""
        if self._earlier is None:
            return False
        earlier = self._earlier.get("settings", {})
        differences = [
            f"{name} was {earlier.get(name)} and is now {value}" if name.startswith("--") else f"{name} has changed"
            for name, value in settings.items()
            if earlier.get(name) != value
        ]
        if differences:
            raise ValueError(f"cannot resume the run in {self.path}: {'; '.join(differences)}")
        return bool(self._earlier.get("finished"))

    @contextmanager
    def claimed(self, settings: dict[str, Any]) -> Iterator[None]:
        name = hashlib.sha256(bytes(self.path.resolve())).hexdigest()
        try:
            lock = filelock.FileLock(cache_folder() / f"{name}.lock").acquire(blocking=False)
        except filelock.Timeout as error:
            raise FileExistsError(f"--out {self.path} is in use by a run that is still going") from error
        with lock:
            if self._earlier_run() != self._earlier:
                raise FileExistsError(f"--out {self.path} has been used by another run since this one started")
            self.path.mkdir(parents=True, exist_ok=True)
            self._settings = settings
            self._write_run(finished=False)
            try:
                yield
            finally:
                if not self.records and self._latest() is None and self._earlier is None:
                    # There is nothing to keep, so leave the folder free for another try.
                    shutil.rmtree(self.path / CHECKPOINTS, ignore_errors=True)
                    for name in (METRICS, RUN):
                        (self.path / name).unlink(missing_ok=True)

    def restore(self, state: dict[str, Tensor]) -> Progress:
        """Loads the latest checkpoint into `state`, if there is one, and forgets what happened after it."""
        progress, latest = Progress(), self._latest()
        if latest is not None:
            saved, stored = _read_versioned(latest / _PROGRESS), folder.read_tensors(latest / _TENSORS)
            fits = stored.keys() == state.keys() and all(stored[name].shape == state[name].shape for name in state)
            if not fits or not all(isinstance(saved.get(each.name), int) for each in fields(Progress)):
                raise ValueError(f"{latest} is damaged, or is another run's checkpoint")
            for name, tensor in state.items():
                tensor.copy_(stored[name])
            progress = Progress(**{each.name: saved[each.name] for each in fields(Progress)})
        self.records = [record for record in self._read_metrics() if record.step <= progress.step]
        with folder.replacing(self.path / METRICS) as partial:
            partial.write_text("".join(f"{record.to_json()}\n" for record in self.records))
        self._tidy(keep=latest)
        return progress

    def append(self, record: Record) -> None:
        with folder.naming(self.path / METRICS), (self.path / METRICS).open("a") as metrics:
            print(record.to_json(), file=metrics)
        self.records.append(record)

    def save(self, state: dict[str, Tensor], progress: Progress) -> None:
        whole = self.path / CHECKPOINTS / f"step-{progress.step}"
        partial = whole.with_name(f".{whole.name}")
        try:
            partial.mkdir(parents=True)
            folder.write_tensors(partial / _TENSORS, state)
            folder.write_json(partial / _PROGRESS, {"format": FORMAT_VERSION, **asdict(progress)})
            partial.rename(whole)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        self._write_run(finished=False)
        self._tidy(keep=whole)

    def finish(self) -> None:
        """Call once the model is written, or found to have been."""
        if self._earlier is None or not self._earlier.get("finished"):
            self._write_run(finished=True)
        self._tidy(keep=None)
        with suppress(OSError):
            (self.path / CHECKPOINTS).rmdir()

    def _earlier_run(self) -> dict[str, Any] | None:
        place = self.path.resolve()  # `new/../old` does not exist until `new` is made, and then it is `old`
        if blocker := next((path for path in (place, *place.parents) if path.exists() and not path.is_dir()), None):
            raise NotADirectoryError(f"--out {self.path} cannot be a folder: {blocker} is a file")
        earlier = _read_versioned(place / RUN) if (place / RUN).exists() else None
        if earlier is not None and self._resume:
            if earlier.get("finished") and not (place / folder.WEIGHTS).exists():
                raise FileNotFoundError(f"the run in {self.path} has finished, and its {folder.WEIGHTS} is gone")
            if earlier.get("checkpointed") and self._latest() is None:
                raise FileNotFoundError(f"cannot resume the run in {self.path}: its {CHECKPOINTS} are gone")
            return earlier
        if earlier is not None and not earlier.get("finished"):
            raise FileExistsError(
                f"--out {self.path} holds a run that has not finished; add --resume or choose another"
            )
        if taken := [name for name in (*_FILES, RUN) if (place / name).exists()]:
            raise FileExistsError(f"--out {self.path} already holds a run ({taken[0]}); choose another folder")
        return None

    def _write_run(self, finished: bool) -> None:
        status = {"finished": finished, "checkpointed": not finished and self._latest() is not None}
        folder.write_json(self.path / RUN, {"format": FORMAT_VERSION, "settings": self._settings, **status})

    def _checkpoints(self) -> list[Path]:
        return [path for path in (self.path / CHECKPOINTS).glob("*step-*") if re.fullmatch(r"\.?step-\d+", path.name)]

    def _latest(self) -> Path | None:
        whole = [path for path in self._checkpoints() if not path.name.startswith(".")]
        return max(whole, key=lambda path: int(path.name.removeprefix("step-")), default=None)

    def _read_metrics(self) -> list[Record]:
        records, path = [], self.path / METRICS
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, TypeError):  # a kill can leave half a line
                records.append(Record(**json.loads(line)))
        return records

    def _tidy(self, keep: Path | None) -> None:
        for path in self._checkpoints():
            if path != keep:
                shutil.rmtree(path)
        for path in folder.leftovers(self.path):
            path.unlink()


def _read_versioned(path: Path) -> dict[str, Any]:
    content = folder.read_json(path)
    if "format" not in content:
        raise FileExistsError(f"{path} is not fusedml's; choose another --out")
    if content["format"] != FORMAT_VERSION:
        raise ValueError(f"{path} is in format {content['format']} and this fusedml reads {FORMAT_VERSION}: upgrade it")
    return content
