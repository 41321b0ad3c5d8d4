"""The other sequence models beside their twins, with no dropout, on banking77's lengths."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks import twins
from benchmarks.case import OURS, Case, Problem, Provider, Trial
from benchmarks.lengths import sample_lengths
from fusedml import models

Build = Callable[[Problem], Any]
_NEW_TOKENS = 32


def _lengths(problem: Problem, seed: int = 0) -> Tensor:
    return torch.tensor(sample_lengths("banking77", problem["batch"], seed))


def _padded(problem: Problem, seed: int) -> Tensor:
    lengths, generator = _lengths(problem, seed), torch.Generator().manual_seed(seed)
    real = torch.arange(int(lengths.max())) < lengths[:, None]
    return (torch.randint(1, problem["vocab"], real.shape, generator=generator) * real).to(problem.device)


def _with_our_weights(build: Build, ours: Build, problem: Problem) -> Any:
    torch.manual_seed(0)
    weights, model = ours(problem).bfloat16().state_dict(), build(problem)  # exact in either dtype
    model.load_state_dict(weights)
    return model.to(problem.device)


def _step(ours: Build, loss: Callable[[Problem], Callable[[Any], Tensor]], build: Build, problem: Problem) -> Trial:
    model, loss_of = _with_our_weights(build, ours, problem).train(), loss(problem)

    def run() -> None:
        model.zero_grad()
        with torch.autocast(problem.device.type, torch.bfloat16, enabled=problem.dtype == torch.bfloat16):
            value = loss_of(model)
        value.backward()

    def gradients(_: None) -> dict[str, Tensor]:
        found = [param.grad.flatten() for _, param in sorted(model.named_parameters()) if param.grad is not None]
        return {"gradients": torch.cat(found)}

    return Trial(run, gradients, lambda: list(model.parameters()))


def _translation(problem: Problem) -> Callable[[Any], Tensor]:
    source, target = _padded(problem, 0), _padded(problem, 1)
    return lambda model: model.loss(source, target)


def _both_ways(problem: Problem) -> Callable[[Any], Tensor]:
    ids, lengths = _padded(problem, 0), _lengths(problem)
    return lambda model: model.loss(ids, lengths)


def _random_text(problem: Problem) -> Tensor:
    shape, generator = (problem["batch"], problem["length"]), torch.Generator().manual_seed(0)
    return torch.randint(problem["vocab"], shape, generator=generator).to(problem.device)


def _causal(problem: Problem) -> Callable[[Any], Tensor]:
    ids = _random_text(problem)
    return lambda model: model(ids, labels=ids, use_cache=False).loss


def _gpt2_config(problem: Problem) -> models.GPT2Config:
    rates: dict[str, Any] = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = problem["vocab"], 1024, problem["width"], problem["layers"], max(problem["width"] // 64, 1)
    return models.GPT2Config(*sizes, bos_token_id=None, eos_token_id=None, **rates)


def _our_gpt2(problem: Problem) -> Any:
    return models.GPT2LMHeadModel(_gpt2_config(problem))


def _their_gpt2(problem: Problem) -> Any:
    import transformers

    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**_gpt2_config(problem).to_dict()))


def _generation(build: Build, problem: Problem) -> Trial:
    model, ids = _with_our_weights(build, _our_gpt2, problem).to(problem.dtype).eval(), _random_text(problem)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": _NEW_TOKENS, "do_sample": False}

    @torch.no_grad()
    def logits(tokens: Tensor) -> dict[str, Tensor]:
        """Of the prompt, since with random weights a rounding can change the text."""
        return {"logits": model(ids).logits[:, -1], "length": torch.tensor(float(tokens.shape[1]), device=ids.device)}

    return Trial(lambda: model.generate(ids, **options), logits, lambda: list(model.parameters()))


def _case(name: str, description: str, trial: Any, ours: Build, twin: Build, gpu: dict, cpu: dict) -> Case:
    def tokens(problem: Problem) -> int:
        return problem["batch"] * problem["length"] if "length" in problem.sizes else int(_lengths(problem).sum())

    def work(problem: Problem) -> tuple[float, float]:
        with torch.device("meta"):
            sizes = {name: param.numel() for name, param in ours(problem).named_parameters()}
        weights = sum(size for name, size in sizes.items() if "embedding" not in name and "wpe" not in name)
        if trial is _generation:  # which reads every weight for each new token
            return 0, _NEW_TOKENS * weights * problem.dtype.itemsize
        return 6 * weights * tokens(problem), 0

    needs = "transformers" if twin is _their_gpt2 else None
    providers = {
        OURS: Provider(functools.partial(trial, ours)),
        "eager": Provider(functools.partial(trial, twin), needs=needs),
    }
    toy = cpu | {"vocab": 50, "width": 32, "layers": 1, "batch": 2}
    return Case(
        name, description, providers, functools.partial(trial, twin), [gpu], [cpu], toy, work, 1.0, False, tokens
    )


def _step_case(name: str, model: str, loss: Any, ours: Build, twin: Build, gpu: dict, cpu: dict) -> Case:
    return _case(name, f"Forward and backward of {model}.", functools.partial(_step, ours, loss), ours, twin, gpu, cpu)


def _transformer_sizes(problem: Problem) -> tuple[int, int, int, int, float]:
    return problem["width"], max(problem["width"] // 64, 1), problem["layers"], 4 * problem["width"], 0.0


_SMALL = {"vocab": 8192, "width": 256, "layers": 2, "batch": 32}
_DISTILGPT2 = {"vocab": 50257, "width": 768, "layers": 6}

CASES = [
    _step_case(
        "transformer_step",
        "the encoder-decoder Transformer",
        _translation,
        lambda problem: models.Seq2SeqTransformer(problem["vocab"], problem["vocab"], *_transformer_sizes(problem)),
        lambda problem: twins.Transformer(problem["vocab"], *_transformer_sizes(problem)),
        {"vocab": 32000, "width": 512, "layers": 6, "batch": 256},
        _SMALL,
    ),
    _step_case(
        "gpt2_step",
        "GPT-2",
        _causal,
        _our_gpt2,
        _their_gpt2,
        _DISTILGPT2 | {"batch": 16, "length": 1024},
        _DISTILGPT2 | {"batch": 2, "length": 128},
    ),
    _case(
        "gpt2_generate",
        f"Greedy generation of {_NEW_TOKENS} tokens with a key-value cache.",
        _generation,
        _our_gpt2,
        _their_gpt2,
        _DISTILGPT2 | {"batch": 8, "length": 128},
        _DISTILGPT2 | {"batch": 1, "length": 16},
    ),
    _step_case(
        "lstm_seq2seq_step",
        "the LSTM encoder-decoder with attention",
        _translation,
        lambda problem: models.LSTMSeq2Seq(
            problem["vocab"], problem["vocab"], problem["width"], problem["layers"], 0.0
        ),
        lambda problem: twins.Luong(problem["vocab"], problem["width"], problem["layers"]),
        _SMALL | {"vocab": 32000, "batch": 128},
        _SMALL,
    ),
    _step_case(
        "bidirectional_lm_step",
        "the bidirectional language model",
        _both_ways,
        lambda problem: models.BidirectionalLM(problem["vocab"], problem["width"], problem["layers"], 0.0),
        lambda problem: twins.Elmo(problem["vocab"], problem["width"], problem["layers"]),
        _SMALL | {"vocab": 32000, "width": 512, "batch": 128},
        _SMALL,
    ),
]
