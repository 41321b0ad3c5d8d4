"""fusedml finetune"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fusedml.cli import running
from fusedml.cli.running import option
from fusedml.cli.terminal import say


def finetune(
    model: Annotated[str, Argument(help="A model folder, or a BERT on the Hugging Face hub.", metavar="MODEL")],
    train: Annotated[Path, Argument(help="A .csv, .tsv or .jsonl of texts and labels.", metavar="TABLE")],
    out: running.Out,
    eval: Annotated[Path | None, Option(help="A table to measure accuracy on.", metavar="TABLE")] = None,
    text_field: running.TextField = "text",
    pair_field: Annotated[str | None, Option(help="The column of the second text, to classify pairs.")] = None,
    label_field: Annotated[str | None, option("The column of labels.", "label, or the only other one")] = None,
    encoding: running.Encoding = "utf-8",
    epochs: Annotated[float | None, option("Passes over the table.", "10 up to width 256, or else 3")] = None,
    batch_size: Annotated[int, Option(help="Rows in each step on average, over all processes.")] = 32,
    seq_len: Annotated[int | None, option("Longer texts are cut to this many tokens.", "the model's")] = None,
    lr: running.LearningRate = None,
    seed: running.Seed = 0,
    precision: running.Precision = None,
    grad_accum: running.GradAccum = 1,
    save_every: running.SaveEvery = None,
    max_minutes: running.MaxMinutes = None,
    resume: running.Resume = False,
    backend: running.BackendName = None,
) -> None:
    """Train a classifier of texts or pairs, and write a folder that transformers' pipeline loads."""
    given = {name: value for name, value in locals().items() if name != "backend"}

    from fusedml.training import finetune as run

    with running.training_run(backend, "--batch-size") as (ranks, reporter):
        outcome = run.finetune(run.FinetuneOptions(**given), ranks, reporter)

    if ranks.leads and not outcome.signal and outcome.last and outcome.last.accuracy is not None:
        say(f"Accuracy on {eval}: {outcome.last.accuracy:.1%}")
    running.conclude(outcome, out, ranks.leads)
