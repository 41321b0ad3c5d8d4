"""A whole masked-language-model step: forward, backward, clipping and AdamW.

Every provider starts from the same weights, and gets the same masked batches from the host.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import OURS, Case, Problem, Provider, Trial, compiled
from fusedml.models import BertConfig, BertForMaskedLM
from fusedml.models.bert.model import PackedBatch
from fusedml.modules.packing import Packing
from fusedml.training.graph import Captured, leaving_unchanged
from fusedml.training.trainer import Trainer

_LR = 1e-4


class Batch(NamedTuple):
    ids: Tensor
    slots: Tensor
    labels: Tensor


def _targets(problem: Problem) -> int:
    return round(0.15 * problem["tokens"])


def host_batches(problem: Problem) -> list[Tensor]:
    """Each is one vector, which `_split` takes apart on the device."""
    generator, tokens, targets = torch.Generator().manual_seed(0), problem["tokens"], _targets(problem)
    batches = []
    for _ in range(4):
        ids, labels = torch.randint(1, problem["vocab"], (tokens + targets,), generator=generator).split(tokens)
        batches.append(torch.cat([ids, torch.randperm(tokens, generator=generator)[:targets].sort().values, labels]))
    return [batch.pin_memory() for batch in batches] if problem.device.type == "cuda" else batches


def _split(vector: Tensor, problem: Problem) -> Batch:
    return Batch(*vector.split([problem["tokens"], _targets(problem), _targets(problem)]))


def _our_model(problem: Problem) -> BertForMaskedLM:
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), problem.dropout)
    torch.manual_seed(0)
    with problem.device:
        model = BertForMaskedLM(BertConfig.preset(problem["preset"], vocab_size=problem["vocab"], **rates))
    return model.bfloat16().float()  # exact in either dtype


def _their_model(problem: Problem, vocab: int) -> Any:
    import transformers

    ours = _our_model(problem)
    with problem.device:
        model = transformers.BertForMaskedLM(transformers.BertConfig(**ours.config.to_dict() | {"vocab_size": vocab}))
    with torch.no_grad():
        model.cls.predictions.bias.fill_(-1e4)  # rules out any classes that only pad the vocabulary
        for name, param in ours.named_parameters():
            model.get_parameter(name)[: len(param)] = param
    return model.train()


def _trial(step: Callable[[Tensor], None], model: nn.Module, optimizer: Any, problem: Problem) -> Trial:
    batches = itertools.cycle(host_batches(problem))

    def first_moments(_: None) -> dict[str, Tensor]:
        """After one step these are the clipped gradients, which shows that the whole step ran."""
        words = model.get_parameter("bert.embeddings.word_embeddings.weight")
        layers = [param for name, param in sorted(model.named_parameters()) if ".encoder." in name]
        return {
            "words": optimizer.state[words]["exp_avg"][: problem["vocab"]],
            "layers": torch.cat([optimizer.state[param]["exp_avg"].flatten() for param in layers]),
        }

    def state() -> list[Tensor]:
        return [*model.parameters(), *(tensor for each in optimizer.state.values() for tensor in each.values())]

    return Trial(lambda: step(next(batches)), first_moments, state)


def our_trainer(problem: Problem) -> tuple[Trainer, BertForMaskedLM, Callable[[Tensor], None]]:
    model, length = _our_model(problem), problem["length"]
    sequences = Packing.whole(problem["tokens"] // length, length, problem.device).sequences
    positions = torch.arange(problem["tokens"], device=problem.device) % length
    types = torch.zeros_like(positions)

    def loss(vector: Tensor) -> Tensor:
        ids, slots, labels = _split(vector, problem)
        return model.summed_losses(PackedBatch(ids, positions, types, sequences), slots, labels)

    trainer = Trainer(model, loss, _LR, 10**6, problem.dtype)
    return trainer, model, lambda vector: trainer.step([[vector]], [_targets(problem)])


def _ours(problem: Problem) -> Trial:
    trainer, model, step = our_trainer(problem)
    return _trial(step, model, trainer.optimizer, problem)


def _torch_trial(model: nn.Module, loss: Callable[[Batch], Tensor], problem: Problem, graphed: bool = False) -> Trial:
    params, on_gpu = list(model.parameters()), problem.device.type == "cuda"
    optimizer = torch.optim.AdamW(params, _LR, (0.9, 0.98), 1e-6, fused=True, capturable=graphed and on_gpu)

    def step(vector: Tensor) -> None:
        half = problem.dtype == torch.bfloat16
        with torch.autocast(problem.device.type, torch.bfloat16, enabled=half, cache_enabled=False):
            value = loss(_split(vector.to(problem.device, non_blocking=True), problem))
        value.backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    if not (graphed and on_gpu):
        return _trial(step, model, optimizer, problem)
    replay = Captured(step, lambda: params)
    with leaving_unchanged(params):
        replay(host_batches(problem)[0])
    for state in optimizer.state.values():
        torch._foreach_zero_(list(state.values()))
    return _trial(replay, model, optimizer, problem)


def _stock(problem: Problem, compile_it: bool) -> Trial:
    model = _their_model(problem, problem["vocab"])
    forward = compiled(model, problem) if compile_it else model

    def loss(batch: Batch) -> Tensor:
        labels = torch.full_like(batch.ids, -100).scatter_(0, batch.slots, batch.labels)
        return forward(input_ids=batch.ids.view(-1, problem["length"]), labels=labels.view(-1, problem["length"])).loss

    return _torch_trial(model, loss, problem)


def _recipe(problem: Problem, tuned: bool) -> Trial:
    """What an expert would write in plain PyTorch. Untuned, it is the reference, as it needs little memory."""
    model, length = _their_model(problem, -(-problem["vocab"] // 64) * 64), problem["length"]

    def loss(batch: Batch) -> Tensor:
        # While compiling, BertModel builds a mask even for full batches, and that would rule out flash attention.
        hidden = model.bert.encoder(model.bert.embeddings(input_ids=batch.ids.view(-1, length))).last_hidden_state
        return F.cross_entropy(model.cls(hidden.flatten(0, 1)[batch.slots]), batch.labels)

    return _torch_trial(model, compiled(loss, problem) if tuned else loss, problem, graphed=tuned)


def _work(problem: Problem) -> tuple[float, float]:
    config = BertConfig.preset(problem["preset"])
    width = config.hidden_size
    encoder = problem["tokens"] * config.num_hidden_layers * (72 * width**2 + 14 * problem["length"] * width)
    return encoder + 6 * _targets(problem) * width * (width + problem["vocab"]), 0


def _case(preset: str, cpu_tokens: int, target: float) -> Case:
    def sizes(tokens: int) -> list[dict[str, Any]]:
        return [
            {"preset": preset, "vocab": 30522, "tokens": tokens, "length": length, "dropout": 0.1}
            for length in (128, 512)
        ]

    return Case(
        f"bert_{preset}_step",
        f"One pretraining step of BERT-{preset}: forward, backward, clipping and AdamW.",
        {
            OURS: Provider(_ours),
            "eager": Provider(functools.partial(_stock, compile_it=False), needs="transformers"),
            "compiled": Provider(functools.partial(_stock, compile_it=True), needs="transformers"),
            "tuned": Provider(functools.partial(_recipe, tuned=True), needs="transformers"),
        },
        reference=functools.partial(_recipe, tuned=False),
        gpu_sizes=sizes(32768),
        cpu_sizes=sizes(cpu_tokens),
        toy_size={"preset": "tiny", "vocab": 70, "tokens": 128, "length": 32, "dropout": 0.1},
        work=_work,
        target=target,
        single_operation=False,
    )


CASES = [_case("mini", 4096, 2.0), _case("base", 1024, 1.25)]
