"""The `fusedml` command. Commands import torch only when they run, so that --help is quick."""

from typing import Annotated

import typer

import fusedml
from fusedml.cli.fill_mask import fill_mask
from fusedml.cli.finetune import finetune
from fusedml.cli.pretrain import pretrain

app = typer.Typer(
    help="Pretrain a small BERT on your own text and fine-tune it, on fused Triton kernels.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(pretrain)
app.command()(finetune)
app.command()(fill_mask)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"fusedml {fusedml.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="fusedml")
