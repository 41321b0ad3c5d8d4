"""The `fusedml` command. Commands import torch only when they run, so that --help is quick."""

import typer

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


def main() -> None:
    app(prog_name="fusedml")
