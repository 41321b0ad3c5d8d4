"""fusedml pretrain"""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer import Argument, Option

from fusedml.cli.progress import training_progress
from fusedml.cli.terminal import errors_as_one_line, format_guesses, say


def _option(text: str, default: str) -> Any:
    return Option(help=f"{text}  [default: {default}]")


def pretrain(
    out: Annotated[Path, Option(help="The model folder to write.", metavar="DIR")],
    paths: Annotated[
        list[Path] | None,
        Argument(
            help="UTF-8 text: a paragraph a line, a blank line between documents. "
            "With none, a short run on Python's own documentation.",
            metavar="[PATH]...",
        ),
    ] = None,
    preset: Annotated[str | None, _option("tiny, mini, small, medium or base.", "CPU tiny, GPU mini")] = None,
    steps: Annotated[int | None, _option("Optimizer steps.", "CPU 1500, GPU 10000")] = None,
    seq_len: Annotated[int | None, _option("The longest sequence, in tokens.", "CPU 64, GPU 128")] = None,
    batch_tokens: Annotated[int | None, _option("Tokens in each step.", "CPU 4096, GPU 32768")] = None,
    vocab_size: Annotated[int | None, _option("The most tokens to learn.", "CPU 8192, GPU 30522")] = None,
    tokenizer: Annotated[
        str | None, _option("A tokenizer.json, or a folder or hub model that has one.", "train one")
    ] = None,
    lr: Annotated[float | None, _option("The peak learning rate.", "by preset")] = None,
    dropout: Annotated[float | None, _option("The dropout rate while pretraining.", "0")] = None,
    init: Annotated[str | None, _option("neighbours, or standard for BERT's own.", "neighbours")] = None,
    seed: Annotated[int | None, _option("Seeds the weights, the order and the masks.", "0")] = None,
    backend: Annotated[str | None, _option("triton or reference.", "CPU reference, GPU triton")] = None,
) -> None:
    """Train a masked language model, and write a folder that transformers loads."""
    given = {name: value for name, value in locals().items() if name != "backend"}

    import torch

    from fusedml.backend import Backend, use_backend
    from fusedml.training import pretrain as run
    from fusedml.training.options import PretrainOptions

    with errors_as_one_line(), nullcontext() if backend is None else use_backend(cast(Backend, backend)):
        device = run.default_device()
        options = PretrainOptions.with_defaults(device, **given)
        try:
            with training_progress(options.steps) as show:
                last, examples = run.pretrain(options, device, say, show)
        except (MemoryError, RuntimeError) as error:
            # The CPU's allocator has no error type of its own.
            if not (isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "allocate memory" in str(error)):
                raise
            raise ValueError(f"out of memory: lower --batch-tokens from {options.batch_tokens}") from error

    say(f"Held-out loss at [MASK]: {last.held_out_loss:.3f}, against a unigram loss of {last.unigram_loss:.3f}")
    for example in examples:
        typer.echo()
        say(example.text)
        say(f"  was: {example.answer}   guesses: {format_guesses(example.guesses)}")
    typer.echo()
    say(f"Saved the model, metrics.jsonl and loss.png in {out}")
