"""Trains an LSTM with attention, and a Transformer, to turn dates in words into ISO dates. Draws the LSTM's attention.

Usage: python -m examples.translate_dates [--epochs 3] [--plot attention.png]
"""

import datetime
import random
from pathlib import Path

import torch
import typer
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from examples.fit import DEVICE, fit
from fusedml.models import LSTMSeq2Seq, Seq2SeqTransformer
from fusedml.models.translator import Translator

SYMBOLS = "_^$ ,-0123456789abcdefghijklmnopqrstuvwxyz"  # padding, start and end come first
START, END = 1, 2
FORMS = "{day} %B %Y", "%B {nth}, %Y", "%a {day} %b %Y", "the {nth} of %B %Y", "%A, %b {day} %Y"
TEST_DATES = 1000


def in_words(date: datetime.date, rng: random.Random) -> str:
    suffix = "th" if 10 < date.day < 14 else {1: "st", 2: "nd", 3: "rd"}.get(date.day % 10, "th")
    return date.strftime(rng.choice(FORMS).format(day=date.day, nth=f"{date.day}{suffix}")).lower()


def as_ids(texts: list[str]) -> Tensor:
    return pad_sequence([torch.tensor(list(map(SYMBOLS.index, text))) for text in texts], batch_first=True).to(DEVICE)


def train(model: Translator, sources: Tensor, targets: Tensor, epochs: int, lr: float) -> None:
    """The first TEST_DATES are left out of training."""

    def loss(batch: Tensor) -> Tensor:
        return model.loss(sources[TEST_DATES + batch], targets[TEST_DATES + batch])

    def exact_match() -> float:
        written, wanted = model.generate(sources[:TEST_DATES], START, END, targets.shape[1] - 1), targets[:TEST_DATES]
        return (written == wanted).all(1).float().mean().item() if written.shape == wanted.shape else 0.0

    print(type(model).__name__)
    fit(model, loss, len(sources) - TEST_DATES, exact_match, "exact match", epochs=epochs, batch_size=64, lr=lr)


@torch.no_grad()
def draw_attention(model: LSTMSeq2Seq, text: str, path: Path) -> None:
    source = as_ids([text])
    written = model.generate(source, START, END, 10)
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.imshow(model.attention_map(source, written[:, :-1])[0].cpu().numpy(), cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(text)), list(text))
    axes.set_yticks(range(written.shape[1] - 1), [SYMBOLS[each] for each in written[0, 1:]], parse_math=False)
    axes.set(xlabel="read", ylabel="written", title="Where the decoder looks")
    figure.savefig(path, dpi=130)
    print(f"Wrote {path}")


def main(epochs: int = 3, examples: int = 16000, plot: Path = Path("attention.png")) -> None:
    rng, first = random.Random(0), datetime.date(1900, 1, 1)
    dates = [first + datetime.timedelta(days) for days in rng.sample(range(73000), TEST_DATES + examples)]
    sources, targets = as_ids([in_words(date, rng) for date in dates]), as_ids([f"^{date}$" for date in dates])
    torch.manual_seed(0)
    lstm = LSTMSeq2Seq(len(SYMBOLS), len(SYMBOLS), 64, dropout=0.0).to(DEVICE)
    train(lstm, sources, targets, epochs, 1e-2)
    draw_attention(lstm, "the 23rd of september 1987", plot)
    train(Seq2SeqTransformer(len(SYMBOLS), len(SYMBOLS), 64, 4, 2, 128, 0.0).to(DEVICE), sources, targets, epochs, 3e-3)


if __name__ == "__main__":
    typer.run(main)
