"""fusedml fill-mask"""

from typing import Annotated

from typer import Argument, Option

from fusedml.cli.terminal import errors_as_one_line, format_guesses, say


def fill_mask(
    model: Annotated[str, Argument(help="A model folder, or a BERT on the Hugging Face hub.", metavar="DIR")],
    text: Annotated[str, Argument(help="Text with one or more [MASK] in it.", metavar="TEXT")],
    top_k: Annotated[int, Option(help="Guesses to show for each [MASK].")] = 5,
) -> None:
    """Show the likeliest words for each [MASK], a line for each."""
    from fusedml.models import BertForMaskedLM
    from fusedml.training import fill_mask as run
    from fusedml.training.vocabulary import load_tokenizer, trained_length

    # One sentence is done on the CPU before a GPU would have started.
    with errors_as_one_line():
        masks = run.fill_mask(
            BertForMaskedLM.from_pretrained(model), load_tokenizer(model), text, top_k, trained_length(model)
        )
    for guesses in masks:
        say(format_guesses(guesses))
