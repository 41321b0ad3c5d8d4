"""The fine-tuning run: a pretrained BERT and a labelled table in, a classifier out."""

import functools
import math
from dataclasses import dataclass
from itertools import accumulate, takewhile
from pathlib import Path

import torch

from fusedml.models import BertConfig, BertForSequenceClassification
from fusedml.training import loop, starting, vocabulary
from fusedml.training.classification import Classification
from fusedml.training.labelled import Columns, read_labelled
from fusedml.training.options import RunOptions
from fusedml.training.ranks import Ranks
from fusedml.training.reporter import Reporter
from fusedml.training.run_folder import RunFolder
from fusedml.training.tables import folded

_EVALUATION_BATCH_FACTOR = 4  # with no activations to keep, larger batches fit


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions(RunOptions):
    model: str
    train: Path
    eval: Path | None = None
    pair_field: str | None = None
    label_field: str | None = None
    epochs: float | None = None
    batch_size: int = 32
    seq_len: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_limits(epochs=(0.001, 10_000), batch_size=(1, 2**16), seq_len=(5, 2**15))
        named = [folded(name) for name in (self.text_field, self.pair_field, self.label_field) if name is not None]
        if len(set(named)) < len(named):
            raise ValueError("--text-field, --pair-field and --label-field must name different columns")


def finetune(options: FinetuneOptions, ranks: Ranks, reporter: Reporter) -> loop.Outcome:
    """Every process reads the model's tokenizer and the tables, which are small."""
    folder = RunFolder(options.out, options.resume) if ranks.leads else None
    config, tokenizer = BertConfig.from_pretrained(options.model), vocabulary.load_tokenizer(options.model)
    seq_len = options.seq_len or min(
        vocabulary.trained_length(options.model) or math.inf, config.max_position_embeddings
    )
    starting.check_fit(config, tokenizer, int(seq_len), options.pair_field is not None)
    columns = Columns(options.text_field, options.pair_field, options.label_field)
    read = functools.partial(
        read_labelled, encoding=options.encoding, columns=columns, tokenizer=tokenizer, seq_len=int(seq_len)
    )
    table = read(options.train)
    test_table = None if options.eval is None else read(options.eval, names=table.names)
    reporter.say(
        f"{len(table.labels):,} rows to train on, with {len(table.names):,} labels such as {table.names[0]!r:.40}"
    )
    if table.truncated:
        reporter.say(f"{table.truncated:,} of them are cut short at {seq_len} tokens")
    if test_table is not None and test_table.truncated:
        reporter.say(f"{test_table.truncated:,} rows of --eval are cut short at {seq_len} tokens")
    if (unknown := (table.tokens == tokenizer.token_to_id(vocabulary.UNK)).mean()) > vocabulary.NOTABLE_UNKNOWN_SHARE:
        reporter.say(f"Warning: {unknown:.0%} of the tokens are {vocabulary.UNK}; the model was not made for this text")

    torch.manual_seed(options.seed)
    labels = {"id2label": dict(enumerate(table.names)), "problem_type": "single_label_classification"}
    model = starting.load(BertForSequenceClassification, options.model, ranks, Reporter(), **labels)
    model.reset_classifier()  # one that it had was for other labels
    task = Classification(model, table, tokenizer, options.batch_size, options.sharing(ranks))
    test_size = _EVALUATION_BATCH_FACTOR * options.batch_size
    test = (
        None if test_table is None else Classification(model, test_table, tokenizer, test_size, options.sharing(ranks))
    )

    # Narrow models need larger rates and more passes. The two ends are BERT's own advice and a measurement on tiny.
    lr = options.lr or min(5e-5 * (768 / config.hidden_size) ** 1.67, 1e-3)
    epochs = options.epochs or (10 if config.hidden_size <= 256 else 3)
    taken = accumulate(batch.examples for batch in task.batches.shuffled(options.seed))
    steps = 1 + sum(1 for _ in takewhile(lambda examples: examples < epochs * len(table.labels), taken))
    settings = options.settings(ranks.device, "batch_size", lr=lr, epochs=epochs, seq_len=seq_len)
    settings |= {"the table": table.digest, "the model": starting.digest_of(model, ranks)}
    settings["the table of --eval"] = test_table and test_table.digest
    reporter.say(starting.announcement(options.model, model, f"{epochs:g} epochs in {steps:,} steps", ranks))
    evaluate = dict if test is None else functools.partial(test.evaluate, ranks)
    job = loop.Job(task, evaluate, tokenizer, int(seq_len), lr, steps, settings)
    return loop.run(job, options, folder, ranks, reporter)
