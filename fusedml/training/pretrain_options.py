"""What a pretraining run is asked to do, with defaults that suit the machine."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusedml.models import BertConfig, GPT2Config
from fusedml.models.config import PRESETS
from fusedml.training.options import RunOptions, flag
from fusedml.training.ranks import Ranks

_LEARNING_RATES = {"tiny": 3e-3, "mini": 1.5e-3, "small": 1e-3, "medium": 6e-4, "base": 1e-4}

_ON_CPU = {"preset": "tiny", "steps": 1500, "seq_len": 64, "batch_tokens": 4096, "vocab_size": 8192}
_ON_GPU = {"preset": "mini", "steps": 10_000, "seq_len": 128, "batch_tokens": 32_768, "vocab_size": 30_522}
# The built-in text has under half a million tokens.
_DEMO_ON_CPU = _ON_CPU | {"steps": 1000, "batch_tokens": 2048, "vocab_size": 4096}
_DEMO_ON_GPU = _ON_GPU | {"steps": 2000, "batch_tokens": 8192, "vocab_size": 4096}
# Flags that mean nothing beside another, and why.
_OVERRULED = {
    "tokenizer": (("vocab_size", "cased"), "is for training a vocabulary, and --tokenizer brings its own"),
    "init_from": (("vocab_size", "cased", "preset", "init"), "is for a new model, and --init-from brings its own"),
}


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(RunOptions):
    paths: list[Path]
    preset: str
    steps: int
    seq_len: int
    batch_tokens: int
    vocab_size: int
    tokenizer: str | None = None
    cased: bool = False
    init: str = "neighbours"
    init_from: str | None = None
    objective: str = "mlm"
    whole_word_masking: bool = False
    dropout: float = 0.0

    @classmethod
    def with_defaults(cls, device: torch.device, **given: Any) -> "PretrainOptions":
        """Fills in whatever is missing, None or False."""
        given = {name: value for name, value in given.items() if value is not None and value is not False}
        for name, (others, reason) in _OVERRULED.items():
            if name in given and (other := next((other for other in others if other in given), None)):
                raise ValueError(f"{flag(other)} {reason}")
        if given.get("objective") == "causal" and (names := {"init", "whole_word_masking"} & given.keys()):
            raise ValueError(f"{flag(min(names))} is for BERT, and --objective causal trains a GPT-2")
        on_cpu, on_gpu = (_ON_CPU, _ON_GPU) if given.get("paths") else (_DEMO_ON_CPU, _DEMO_ON_GPU)
        values: dict[str, Any] = {"paths": [], **(on_gpu if device.type == "cuda" else on_cpu), **given}
        if "batch_tokens" not in given:
            values["batch_tokens"] = max(values["batch_tokens"], values["seq_len"])
        if "seq_len" not in given:
            values["seq_len"] = max(min(values["seq_len"], values["batch_tokens"]), 3)
        return cls(**values)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_choice("preset", PRESETS)
        self.check_choice("init", ("neighbours", "standard"))
        self.check_choice("objective", ("mlm", "mlm+nsp", "causal"))
        self.check_limits(steps=(1, 10**9), seq_len=(5 if self.predicts_next_sentence else 3, 2**15))
        self.check_limits(batch_tokens=(3, 2**24), vocab_size=(16, 2**20), dropout=(0, 0.9))
        if self.batch_tokens < self.seq_len:
            raise ValueError(f"--batch-tokens {self.batch_tokens} cannot hold one --seq-len of {self.seq_len}")

    @property
    def predicts_next_sentence(self) -> bool:
        return self.objective == "mlm+nsp"

    def lr_for(self, config: BertConfig | GPT2Config) -> float:
        if self.lr is not None:
            return self.lr
        # A trained model takes a smaller rate: BERT-base's own 1e-4, scaled by width.
        return _LEARNING_RATES[self.preset] if self.init_from is None else 1e-4 * 768 / config.hidden_size

    def check_memory(self, config: BertConfig | GPT2Config, ranks: Ranks) -> None:
        """Refuses a run that cannot fit. On a CPU it would otherwise be killed without a word."""
        # Backward needs at least 9 values for each token, layer and unit of width, and 16 where nothing is fused.
        if ranks.device.type == "cuda":
            values, available = 9 * config.hidden_size, torch.cuda.get_device_properties(ranks.device).total_memory
        elif hasattr(os, "sysconf"):
            values = 16 * config.hidden_size + (3 * config.num_attention_heads * self.seq_len if self.dropout else 0)
            available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        else:
            return
        tokens, whole_layers = self.batch_tokens // self.sharing(ranks).parts, config.num_hidden_layers - 0.75
        needed = tokens * whole_layers * values * self.dtype_on(ranks.device).itemsize
        if needed > available:
            raise ValueError(
                f"--batch-tokens {self.batch_tokens:,} needs at least {needed / 2**30:.0f} GiB, and the "
                f"{ranks.device.type} has {available / 2**30:.0f} GiB; lower it, or raise --grad-accum"
            )
