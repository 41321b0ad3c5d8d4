"""Held-out loss against tokens: `fusedml pretrain`, or transformers' BERT with its standard recipe on the same batches.

Each call trains one model into --out, and merges its curve into the results and their plot.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

import fusedml
from fusedml.models import BertConfig
from fusedml.models.folder import replacing
from fusedml.training import vocabulary
from fusedml.training.batches import Sharing
from fusedml.training.data import prepare
from fusedml.training.masking import Masker
from fusedml.training.objective import Objective
from fusedml.training.pretrain import pretrain
from fusedml.training.pretrain_options import PretrainOptions
from fusedml.training.ranks import Ranks, joined
from fusedml.training.report import METRICS
from fusedml.training.reporter import Reporter

_ROOT = Path(__file__).parents[1]
_CURVES, _PLOT = _ROOT / "benchmarks/convergence.json", _ROOT / "docs/plots/convergence.png"
_EVALUATIONS = 10

Point = tuple[int, float]  # tokens, held-out loss


class _OnPaddedBatches(Objective):
    def losses(self, *inputs: Tensor) -> Tensor:
        ids, positions, _, cu_seqlens, slots, labels = (each.long() for each in inputs)
        real = torch.arange(int(positions.max()) + 1, device=ids.device) < cu_seqlens.diff()[:, None]
        targets = torch.full_like(ids, -100).index_copy(0, slots, labels)
        targets = torch.full_like(real, -100, dtype=torch.int64).masked_scatter(real, targets)
        batch = {"input_ids": torch.zeros_like(targets).masked_scatter(real, ids), "attention_mask": real.long()}
        if self.model.training:
            return self.model(**batch, labels=targets).loss[None] * len(labels)
        hidden = self.model.bert(**batch).last_hidden_state[targets != -100]
        return F.cross_entropy(self.model.cls.predictions(hidden), labels, reduction="sum")[None]


def standard(options: PretrainOptions, ranks: Ranks) -> Iterator[Point]:
    """BERT's initialisation, AdamW's default betas, and 10% warm-up before linear decay."""
    import transformers

    data = prepare(options, ranks, Reporter())
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), options.dropout)
    config = BertConfig.preset(options.preset, vocab_size=len(data.log_frequencies), **rates)
    torch.manual_seed(options.seed)
    # Patching saves time, and changes no value.
    model = fusedml.patch(transformers.BertForMaskedLM(transformers.BertConfig(**config.to_dict())), loss_only=True)
    shared = data.tokenizer, Masker(data.tokenizer), options.seq_len, options.batch_tokens, Sharing()
    training, held_out = (
        _OnPaddedBatches(model.to(ranks.device), data.tokens, text, *shared) for text in data.split[:2]
    )
    groups = [
        {"params": [param for param in model.parameters() if (param.ndim > 1) == decays], "weight_decay": 0.01 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, options.lr_for(config), eps=1e-6, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, options.steps // 10, options.steps)

    tokens = 0
    for step, batch in zip(range(1, options.steps + 1), training.batches.shuffled(options.seed), strict=False):
        inputs, [targets] = training.encode(batch.parts[0], options.seed, step)
        model.train()
        (training.losses(*(each.to(ranks.device) for each in inputs)) / max(targets, 1)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        tokens += batch.tokens
        if (options.steps - step) % -(-options.steps // _EVALUATIONS) == 0:
            with torch.no_grad():
                model.eval()
                yield tokens, held_out.evaluate(ranks, data.log_frequencies)["held_out_loss"]
    model.config.update(dict.fromkeys(rates, BertConfig.hidden_dropout_prob))  # for fine-tuning
    model.save_pretrained(options.out)
    vocabulary.save_tokenizer(data.tokenizer, options.out, options.seq_len)


def ours(options: PretrainOptions, ranks: Ranks) -> Iterator[Point]:
    pretrain(options, ranks, Reporter())
    records = map(json.loads, (options.out / METRICS).read_text().splitlines())
    return ((record["tokens"], record["held_out_loss"]) for record in records if "held_out_loss" in record)


def record(name: str, points: list[Point], curves_path: Path, plot_path: Path) -> None:
    with filelock.FileLock(curves_path.with_name(".convergence.lock")):
        curves: dict[str, Any] = json.loads(curves_path.read_text()) if curves_path.exists() else {}
        curves[name] = [[tokens, round(loss, 3)] for tokens, loss in points]
        lines = [f" {json.dumps(name)}: {json.dumps(curve)}" for name, curve in sorted(curves.items())]
        with replacing(curves_path) as partial:
            partial.write_text("{\n" + ",\n".join(lines) + "\n}\n")

        figure = Figure(figsize=(7.5, 5.5), layout="constrained")
        axes = figure.subplots()
        for label, curve in sorted(curves.items()):
            style = "--" if "standard" in label else "-"
            axes.plot(*zip(*curve, strict=True), style, marker="o", markevery=[-1], label=label)
        axes.set(xscale="log", xlabel="tokens", ylabel="held-out loss at [MASK] (nats)")
        axes.grid(alpha=0.3, which="both")
        figure.legend(fontsize=8, loc="outside lower center")
        figure.savefig(plot_path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("recipe", choices=("fusedml", "standard"))
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--preset")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--dropout", type=float, help="by default 0.1 for the standard recipe")
    parser.add_argument("--init", help="of the fusedml recipe")
    given = vars(parser.parse_args())
    recipe = given.pop("recipe")
    if recipe == "standard" and given["dropout"] is None:
        given["dropout"] = 0.1
    with joined() as ranks:
        options = PretrainOptions.with_defaults(ranks.device, **given)
        points = []
        for point in (ours if recipe == "fusedml" else standard)(options, ranks):
            print(f"{point[0]:,} tokens: {point[1]:.3f}", flush=True)
            points.append(point)
    lr = options.lr_for(BertConfig.preset(options.preset))
    name = f"{recipe} with the standard start" if recipe == "fusedml" and options.init == "standard" else recipe
    settings = f"{options.preset}, {options.steps} steps, lr {lr:g}, dropout {options.dropout:g}"
    record(f"{name}, {settings}", points, _CURVES, _PLOT)


if __name__ == "__main__":
    main()
