"""The loop that pretraining and fine-tuning share: steps, reports, checkpoints, and stopping."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from fusedml.training import vocabulary
from fusedml.training.batches import Batches, Part
from fusedml.training.framing import Inputs
from fusedml.training.interruptions import deferred_signals
from fusedml.training.options import RunOptions
from fusedml.training.ranks import Ranks
from fusedml.training.report import PLOT, Record, plot_losses
from fusedml.training.reporter import Reporter
from fusedml.training.run_folder import Progress, RunFolder
from fusedml.training.trainer import Trainer

_EVALUATIONS = 10
_SECONDS_BETWEEN_SAVES = 300


class Task(Protocol):
    @property
    def model(self) -> Any: ...

    batches: Batches
    terms: int

    def encode(self, part: Part, seed: int, step: int) -> tuple[Inputs, list[int]]: ...

    def losses(self, *inputs: Tensor) -> Tensor: ...


class Job(NamedTuple):
    task: Task
    evaluate: Callable[[], dict[str, float]]
    tokenizer: Tokenizer
    seq_len: int
    lr: float
    steps: int
    settings: dict[str, Any]  # what a resumed run has to repeat


class Outcome(NamedTuple):
    step: int
    steps: int
    last: Record | None  # None if this call took no step
    signal: int = 0  # that stopped it, in which case only a checkpoint was written


class _Due(NamedTuple):
    """What the processes have agreed to do after a step."""

    save: bool
    time_up: bool
    signal: int


def run(job: Job, options: RunOptions, folder: RunFolder | None, ranks: Ranks, reporter: Reporter) -> Outcome:
    """Only the leader has a `folder`."""
    _check_agreement(job.settings | {"--grad-accum": options.grad_accum}, ranks)
    if ranks.from_leader(folder and folder.has_finished(job.settings)):
        if folder:
            folder.finish()
        return Outcome(job.steps, job.steps, None)
    with folder.claimed(job.settings) if folder else nullcontext(), deferred_signals() as signals:
        loop = _Loop(job, options, folder, ranks, reporter, signals)
        outcome = loop.train()
        if not outcome.signal:
            loop.trainer.finish()
        if folder and not outcome.signal:
            job.task.model.eval().save_pretrained(folder.path)
            vocabulary.save_tokenizer(job.tokenizer, folder.path, job.seq_len)
            plot_losses(folder.records, folder.path / PLOT)
            if outcome.step == job.steps:
                folder.finish()
    return outcome


def _check_agreement(settings: dict[str, Any], ranks: Ranks) -> None:
    leaders = ranks.from_leader(settings)
    dissent = ranks.sum([leaders[name] != value for name, value in settings.items()])
    if differing := [name for name, count in zip(settings, dissent, strict=True) if count]:
        raise ValueError(f"the processes differ in {', '.join(differing)}; start each with the same command and files")


class _Loop:
    def __init__(
        self,
        job: Job,
        options: RunOptions,
        folder: RunFolder | None,
        ranks: Ranks,
        reporter: Reporter,
        signals: list[int],
    ) -> None:
        self.job, self.options, self.folder, self.ranks, self.reporter = job, options, folder, ranks, reporter
        self.signals, task = signals, job.task
        self.trainer = Trainer(
            task.model.to(ranks.device),
            task.losses,
            job.lr,
            job.steps,
            options.dtype_on(ranks.device),
            terms=task.terms,
            seed=options.seed,
            ranks=ranks,
            in_parts=task.batches.sharing.parts > 1,
        )
        state = self.trainer.state()
        self.progress = Progress(**ranks.from_leader(folder and asdict(folder.restore(state))))
        ranks.copy_from_leader(list(state.values()))
        self.trainer.steps_taken, self.trainer.steps_reported = self.progress.step, self.progress.reported_step
        if self.progress.step:
            reporter.say(f"Resuming after step {self.progress.step:,}")
        self._saved_at, self._timed_from = time.monotonic(), (time.perf_counter(), self.progress.tokens)

    def train(self) -> Outcome:
        steps, progress, record = self.job.steps, self.progress, None
        # A report waits for the device, so a fast one gets fewer.
        report_every = 50 if self.ranks.device.type == "cuda" else 10
        evaluate_every = report_every * math.ceil(steps / _EVALUATIONS / report_every)
        for due in self._steps():
            last = progress.step == steps or due.time_up
            if last or progress.step % report_every == 0:
                record = self._report(evaluating=last or progress.step % evaluate_every == 0)
            if progress.step < steps and any(due):
                self._save()
                if due.time_up or due.signal:
                    return Outcome(progress.step, steps, record, due.signal)
        return Outcome(steps, steps, record)

    def _steps(self) -> Iterator[_Due]:
        task, progress, seed = self.job.task, self.progress, self.options.seed
        batches = task.batches.shuffled(seed, progress.examples)
        while progress.step < self.job.steps:
            batch = next(batches)
            progress.step += 1
            encoded = [task.encode(part, seed, progress.step) for part in batch.parts]
            counts = np.sum([[0] * task.terms, *(counts for _, counts in encoded)], axis=0).tolist()
            *labels, save, time_up, interrupted, terminated = self.ranks.sum([*counts, *self._own_votes()])
            self.trainer.step([inputs for inputs, _ in encoded], labels)
            progress.examples += batch.examples
            progress.tokens += batch.tokens
            yield _Due(bool(save), bool(time_up), signal.SIGINT if interrupted else signal.SIGTERM if terminated else 0)

    def _own_votes(self) -> list[bool]:
        every, now = self.options.save_every, time.monotonic()
        save = self.progress.step % every == 0 if every else now - self._saved_at > _SECONDS_BETWEEN_SAVES
        return [save, now > self.options.deadline, signal.SIGINT in self.signals, signal.SIGTERM in self.signals]

    def _report(self, evaluating: bool) -> Record:
        loss, (since, tokens_then), progress = self.trainer.mean_loss(), self._timed_from, self.progress
        speed, model = (progress.tokens - tokens_then) / (time.perf_counter() - since), self.job.task.model
        figures = {}
        if evaluating:
            with torch.no_grad():
                model.eval()
                figures = self.job.evaluate()
                model.train()
        self._check_finite(math.isfinite(loss + sum(figures.values())))
        record = Record(progress.step, loss, self.trainer.lr, progress.tokens, speed, **figures)
        progress.reported_step = progress.step
        if self.folder:
            self.folder.append(record)
        self.reporter.record(record, self.job.steps, milestone=evaluating)
        self._timed_from = time.perf_counter(), progress.tokens
        return record

    def _save(self) -> None:
        state = self.trainer.state()
        self._check_finite(bool(torch.stack([tensor.isfinite().all() for tensor in state.values()]).all()))
        if self.folder:
            self.folder.save(state, self.progress)
        self._saved_at = time.monotonic()

    def _check_finite(self, finite: bool) -> None:
        if not finite:
            raise FloatingPointError(
                f"the loss became NaN or infinite by step {self.progress.step}; try a lower --lr, in a new --out"
            )
