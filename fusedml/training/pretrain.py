"""The pretraining run: prepare the text, make or load the model, and train it."""

import functools
from typing import Any

import torch

from fusedml.models import BertConfig, BertForMaskedLM, BertForPreTraining, GPT2Config, GPT2LMHeadModel
from fusedml.models.bert.neighbour_start import start_on_neighbours
from fusedml.training import fill_mask, loop, starting, vocabulary
from fusedml.training.causal import CausalObjective
from fusedml.training.data import PretrainingData, prepare
from fusedml.training.masking import Masker
from fusedml.training.objective import Objective, TextObjective
from fusedml.training.pretrain_options import PretrainOptions
from fusedml.training.ranks import Ranks
from fusedml.training.reporter import Reporter
from fusedml.training.run_folder import RunFolder
from fusedml.training.word_vectors import word_vectors

_MODELS: dict[str, Any] = {"mlm": BertForMaskedLM, "mlm+nsp": BertForPreTraining, "causal": GPT2LMHeadModel}
_SETTINGS = "preset", "steps", "seq_len", "batch_tokens", "init", "objective", "whole_word_masking", "dropout"


def pretrain(
    options: PretrainOptions, ranks: Ranks, reporter: Reporter
) -> tuple[loop.Outcome, list[fill_mask.Example]]:
    """Nothing is written to `options.out` until the options and the text have passed every check."""
    folder = RunFolder(options.out, options.resume) if ranks.leads else None
    kind, causal = _MODELS[options.objective], options.objective == "causal"
    torch.manual_seed(options.seed)
    loaded = None if options.init_from is None else starting.load(kind, options.init_from, ranks, reporter)
    options.check_memory(BertConfig.preset(options.preset) if loaded is None else loaded.config, ranks)
    data = prepare(options, ranks, reporter)
    model = _fresh_model(kind, options, data, ranks.leads) if loaded is None else loaded
    starting.check_fit(model.config, data.tokenizer, options.seq_len, options.predicts_next_sentence)
    # The saved config keeps its own rate, which is the one that fine-tuning will want.
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = options.dropout

    training, held_out = (_objective(model, data, text, options, ranks) for text in data.split[:2])
    lr = options.lr_for(model.config)
    settings = options.settings(ranks.device, *_SETTINGS, lr=lr) | {
        "the text": data.digest,
        "the tokenizer (--tokenizer, --vocab-size or --cased)": vocabulary.digest_of(data.tokenizer),
        "the model of --init-from": loaded and starting.digest_of(loaded, ranks),
    }
    evaluate = functools.partial(held_out.evaluate, ranks, data.log_frequencies)
    name = options.init_from or f"{'GPT-2' if causal else 'BERT'}-{options.preset}"
    reporter.say(
        starting.announcement(name, model, f"{options.steps:,} steps of {options.batch_tokens:,} tokens", ranks)
    )
    saved_tokenizer = vocabulary.for_prompts(data.tokenizer) if causal else data.tokenizer
    job = loop.Job(training, evaluate, saved_tokenizer, options.seq_len, lr, options.steps, settings)
    outcome = loop.run(job, options, folder, ranks, reporter)
    shows = ranks.leads and outcome.last is not None and not outcome.signal and not causal
    return outcome, fill_mask.examples(model, data.tokenizer, data.tokens, held_out.pieces) if shows else []


def _objective(model: Any, data: PretrainingData, text: Any, options: PretrainOptions, ranks: Ranks) -> TextObjective:
    sizes = options.seq_len, options.batch_tokens, options.sharing(ranks)
    if options.objective == "causal":
        return CausalObjective(model, data.tokens, text, data.tokenizer, *sizes)
    if options.whole_word_masking and not vocabulary.marks_continuations(data.tokenizer):
        raise ValueError("--whole-word-masking needs a tokenizer that marks a word's later pieces, as WordPiece does")
    return Objective(
        model, data.tokens, text, data.tokenizer, Masker(data.tokenizer, options.whole_word_masking), *sizes
    )


def _fresh_model(kind: Any, options: PretrainOptions, data: PretrainingData, leads: bool) -> Any:
    if kind is GPT2LMHeadModel:
        pad, first, last = map(data.tokenizer.token_to_id, (vocabulary.PAD, vocabulary.CLS, vocabulary.SEP))
        ids = {"pad_token_id": pad, "bos_token_id": first, "eos_token_id": last}
        return kind(
            GPT2Config.preset(options.preset, vocab_size=len(data.log_frequencies), n_positions=options.seq_len, **ids)
        )
    config = BertConfig.preset(
        options.preset,
        vocab_size=len(data.log_frequencies),
        pad_token_id=data.tokenizer.token_to_id(vocabulary.PAD),
        max_position_embeddings=max(options.seq_len, BertConfig.max_position_embeddings),
    )
    model = kind(config)
    if options.init == "neighbours" and leads:  # the others are sent its weights
        vectors = functools.partial(word_vectors, data.tokens, data.split.training, data.log_frequencies)
        start_on_neighbours(model, torch.from_numpy(data.log_frequencies), vectors)
    return model
