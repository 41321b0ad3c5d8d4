"""fusedml pretrain"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fusedml.cli import running
from fusedml.cli.running import option
from fusedml.cli.terminal import format_guesses, say


def pretrain(
    out: running.Out,
    paths: Annotated[
        list[Path] | None,
        Argument(
            help="Files or folders: .txt with a blank line between documents, or .jsonl or .csv with a document in "
            "each row; any may be gzipped. With none, a short run on Python's own documentation.",
            metavar="[PATH]...",
        ),
    ] = None,
    text_field: running.TextField = "text",
    encoding: running.Encoding = "utf-8",
    preset: Annotated[str | None, option("tiny, mini, small, medium or base.", "CPU tiny, GPU mini")] = None,
    steps: Annotated[int | None, option("Optimizer steps.", "CPU 1500, GPU 10000")] = None,
    seq_len: Annotated[int | None, option("The longest sequence, in tokens.", "CPU 64, GPU 128")] = None,
    batch_tokens: Annotated[
        int | None, option("Tokens in each step, over all processes.", "CPU 4096, GPU 32768")
    ] = None,
    vocab_size: Annotated[int | None, option("The most tokens to learn.", "CPU 8192, GPU 30522")] = None,
    cased: Annotated[bool, Option("--cased", help="Keep letter case and accents in the vocabulary.")] = False,
    tokenizer: Annotated[str | None, option("A tokenizer.json, or a folder or hub model.", "train one")] = None,
    init: Annotated[str | None, option("neighbours, or standard for BERT's own.", "neighbours")] = None,
    init_from: Annotated[
        str | None, Option(help="A BERT folder or hub model to continue from.", metavar="MODEL")
    ] = None,
    objective: Annotated[
        str, Option(help="mlm; mlm+nsp, to predict the next sentence too; or causal, for a GPT-2.")
    ] = "mlm",
    whole_word_masking: Annotated[bool, Option("--whole-word-masking", help="Mask a word's pieces together.")] = False,
    lr: running.LearningRate = None,
    dropout: Annotated[float, Option(help="The dropout rate while pretraining.")] = 0.0,
    seed: running.Seed = 0,
    precision: running.Precision = None,
    grad_accum: running.GradAccum = 1,
    save_every: running.SaveEvery = None,
    max_minutes: running.MaxMinutes = None,
    resume: running.Resume = False,
    backend: running.BackendName = None,
) -> None:
    """Train a language model, and write a folder that transformers loads."""
    given = {name: value for name, value in locals().items() if name != "backend"}

    from fusedml.training import pretrain as run
    from fusedml.training.pretrain_options import PretrainOptions

    with running.training_run(backend, "--batch-tokens") as (ranks, reporter):
        outcome, examples = run.pretrain(PretrainOptions.with_defaults(ranks.device, **given), ranks, reporter)

    if ranks.leads and not outcome.signal and (last := outcome.last):
        where = "" if objective == "causal" else " at [MASK]"
        if last.held_out_loss is not None:
            say(f"Held-out loss{where}: {last.held_out_loss:.3f}, against a unigram loss of {last.unigram_loss:.3f}")
        for example in examples:
            typer.echo()
            say(example.text)
            say(f"  was: {example.answer}   guesses: {format_guesses(example.guesses)}")
        typer.echo()
    running.conclude(outcome, out, ranks.leads)
