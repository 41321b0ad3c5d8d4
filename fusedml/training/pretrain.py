"""The pretraining run: prepare the text, train, and write the model folder."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from fusedml import backend
from fusedml.models import BertConfig, BertForMaskedLM, folder
from fusedml.models.bert.neighbour_start import start_on_neighbours
from fusedml.training import fill_mask, objective, vocabulary
from fusedml.training.data import PretrainingData, prepare
from fusedml.training.masking import Masker
from fusedml.training.options import PretrainOptions
from fusedml.training.report import METRICS, PLOT, Record, plot_losses
from fusedml.training.trainer import Trainer

_EVALUATIONS = 10
_FILES = (folder.WEIGHTS, folder.CONFIG, vocabulary.TOKENIZER, vocabulary.TOKENIZER_CONFIG, METRICS, PLOT)


class Outcome(NamedTuple):
    last: Record
    examples: list[fill_mask.Example]


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def pretrain(
    options: PretrainOptions,
    device: torch.device,
    say: Callable[[str], None] = print,
    on_record: Callable[[Record], None] = print,
) -> Outcome:
    """Nothing is written to `options.out` until the options and the text have passed every check."""
    _check_unused(options.out)
    options.check_memory(device)
    runs_on = "Triton kernels" if backend.uses_kernels(device) else "plain PyTorch"
    data = prepare(options, say)
    model = _fresh_model(options, data).to(device)
    say(
        f"Training BERT-{options.preset} ({sum(p.numel() for p in model.parameters()) / 1e6:.1f}M parameters) for "
        f"{options.steps:,} steps of {options.batch_tokens:,} tokens, on {device.type} with {runs_on}"
    )

    records = []
    options.out.mkdir(parents=True, exist_ok=True)
    # "x" fails if another run has claimed the folder since it was checked.
    with (options.out / METRICS).open("x") as metrics:
        try:
            for record in _train(model, data, options):
                records.append(record)
                print(record.to_json(), file=metrics, flush=True)
                on_record(record)
        finally:
            if not records:  # there is nothing to keep, so leave the folder free for another try
                (options.out / METRICS).unlink()

    model.eval().save_pretrained(options.out)
    vocabulary.save_tokenizer(data.tokenizer, options.out, options.seq_len)
    plot_losses(records, options.out / PLOT)
    return Outcome(records[-1], fill_mask.examples(model, data.tokenizer, data.held_out))


def _check_unused(out: Path) -> None:
    place = out.resolve()  # `new/../old` does not exist until `new` is made, and then it is `old`
    if blocker := next((path for path in (place, *place.parents) if path.exists() and not path.is_dir()), None):
        raise NotADirectoryError(f"--out {out} cannot be a folder: {blocker} is a file")
    taken = [name for name in _FILES if (place / name).exists()]
    if taken == [METRICS]:
        raise FileExistsError(f"--out {out} holds a run that has not finished; delete its {METRICS} or choose another")
    if taken:
        raise FileExistsError(f"--out {out} already holds a run ({taken[0]}); choose another folder")


def _fresh_model(options: PretrainOptions, data: PretrainingData) -> BertForMaskedLM:
    torch.manual_seed(options.seed)
    config = BertConfig.preset(
        options.preset,
        vocab_size=len(data.log_frequencies),
        pad_token_id=data.tokenizer.token_to_id(vocabulary.PAD),
        max_position_embeddings=max(options.seq_len, BertConfig.max_position_embeddings),
    )
    model = BertForMaskedLM(config)
    # The saved config keeps BERT's usual rate, which is the one that fine-tuning will want.
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = options.dropout
    if options.init == "neighbours":
        start_on_neighbours(model, data.log_frequencies)
    return model


def _train(model: BertForMaskedLM, data: PretrainingData, options: PretrainOptions) -> Iterator[Record]:
    masker, log_frequencies = Masker(data.tokenizer, model.device), data.log_frequencies.to(model.device)
    loss = functools.partial(objective.training_loss, model, data.training, masker)
    trainer = Trainer(model, loss, options.lr, options.steps)
    # A report waits for the device, so a fast one gets fewer.
    report_every = 50 if model.device.type == "cuda" else 10
    evaluate_every = report_every * math.ceil(options.steps / _EVALUATIONS / report_every)

    tokens = tokens_reported = 0
    since = time.perf_counter()
    for step, batch in zip(range(1, options.steps + 1), data.training.shuffled(options.seed), strict=False):
        trainer.step(batch)
        tokens += data.training.real_tokens(batch)
        if step % report_every and step < options.steps:
            continue
        mean_loss = trainer.mean_loss()
        record = Record(step, mean_loss, trainer.lr, tokens, (tokens - tokens_reported) / (time.perf_counter() - since))
        if step % evaluate_every == 0 or step == options.steps:
            record.held_out_loss, record.unigram_loss = objective.held_out_loss(
                model, data.held_out, masker, log_frequencies
            )
        if not math.isfinite(record.loss + (record.held_out_loss or 0)):
            raise FloatingPointError(f"the loss became NaN or infinite by step {step}; try a lower --lr")
        yield record
        tokens_reported, since = tokens, time.perf_counter()
    trainer.finish()
