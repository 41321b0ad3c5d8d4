"""transformers' models with `fusedml.patch`, on batches padded to their longest text."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import fusedml
from benchmarks.case import OURS, Case, Problem, Provider, Trial, compiled
from benchmarks.lengths import sample_lengths

_SHAPES = {
    "bert-base": {},
    "minilm": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    "toy": {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 64, "num_attention_heads": 2},
}
_VOCABULARY, _CLASSES = 30522, 77

Prepare = Callable[[Any, Problem], Any]


def _lengths(problem: Problem) -> list[int]:
    return [min(length, problem["longest"]) for length in sample_lengths(problem["text"], problem["batch"])]


def _model(name: str, problem: Problem) -> Any:
    import transformers

    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), problem.dropout)
    vocabulary = 50 if problem["model"] == "toy" else _VOCABULARY
    config = transformers.BertConfig(vocab_size=vocabulary, num_labels=_CLASSES, **rates, **_SHAPES[problem["model"]])
    torch.manual_seed(0)
    with problem.device:
        return getattr(transformers, name)(config).bfloat16().float()  # exact in either dtype


def _batches(model: Any, problem: Problem) -> Iterator[dict[str, Tensor]]:
    """Of one shape, which spares the compiled peer any recompilation or dynamic sizes."""
    lengths, generator = torch.tensor(_lengths(problem)), torch.Generator().manual_seed(0)
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    ids = torch.randint(1, model.config.vocab_size, (4, *mask.shape), generator=generator) * mask
    mask, ids = mask.to(problem.device), ids.to(problem.device)
    return itertools.cycle([{"input_ids": each, "attention_mask": mask} for each in ids])


def _finetune(prepare: Prepare, problem: Problem) -> Trial:
    model = _model("BertForSequenceClassification", problem).train()
    forward, batches = prepare(model, problem), _batches(model, problem)
    labels = torch.arange(problem["batch"], device=problem.device) % _CLASSES

    def run() -> None:
        model.zero_grad()
        with torch.autocast(problem.device.type, torch.bfloat16, enabled=problem.dtype == torch.bfloat16):
            loss = forward(**next(batches), labels=labels).loss
        loss.backward()

    def gradients(_: None) -> dict[str, Tensor]:
        return {"layers": torch.cat([param.grad.flatten() for param in model.bert.encoder.parameters()])}

    return Trial(run, gradients, lambda: list(model.parameters()))


def _embed(prepare: Prepare, problem: Problem) -> Trial:
    model = _model("BertModel", problem).to(problem.dtype).eval()
    forward, batches = prepare(model, problem), _batches(model, problem)

    @torch.inference_mode()
    def run() -> dict[str, Tensor]:
        batch = next(batches)
        mask = batch["attention_mask"][..., None]
        return {"embeddings": (forward(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)}

    return Trial(run, state=lambda: list(model.parameters()))


def _work(passes: int, problem: Problem) -> tuple[float, float]:
    shape, lengths = {"hidden_size": 768, "num_hidden_layers": 12} | _SHAPES[problem["model"]], _lengths(problem)
    width, layers = shape["hidden_size"], shape["num_hidden_layers"]
    flops = layers * sum(24 * length * width**2 + 4 * length**2 * width for length in lengths)
    return passes * flops, passes * 12 * layers * width**2 * problem.dtype.itemsize


def _case(
    name: str,
    description: str,
    build: Callable[[Prepare, Problem], Trial],
    unpad: bool,
    passes: int,
    sizes: dict[str, Any],
    gpu_batches: tuple[int, ...],
    cpu_batches: tuple[int, ...],
) -> Case:
    ways: dict[str, Prepare] = {
        OURS: lambda model, _: fusedml.patch(model, unpad=unpad),
        "eager": lambda model, _: model,
        "compiled": lambda model, problem: compiled(model, problem, with_graphs=True),
    }
    return Case(
        name,
        description,
        {key: Provider(functools.partial(build, way), needs="transformers") for key, way in ways.items()},
        reference=functools.partial(build, ways["eager"]),
        gpu_sizes=[sizes | {"batch": batch} for batch in gpu_batches],
        cpu_sizes=[sizes | {"batch": batch} for batch in cpu_batches],
        toy_size=sizes | {"model": "toy", "batch": 16, "longest": 14},
        work=functools.partial(_work, passes),
        target=2.0,
        single_operation=False,
        tokens=lambda problem: sum(_lengths(problem)),
    )


CASES = [
    _case(
        "patched_finetune",
        "A BERT-base classifier on the lengths of banking77's queries, forward and backward.",
        _finetune,
        unpad=False,
        passes=3,
        sizes={"model": "bert-base", "text": "banking77", "longest": 128, "dropout": 0.1},
        gpu_batches=(32, 256),
        cpu_batches=(32,),
    ),
    _case(
        "patched_embed",
        "Mean-pooled embeddings from MiniLM, with `unpad=True`, on the lengths of English Wikipedia's paragraphs.",
        _embed,
        unpad=True,
        passes=1,
        sizes={"model": "minilm", "text": "wiki_en", "longest": 512},
        gpu_batches=(1, 32, 256),
        cpu_batches=(1, 32),
    ),
]
