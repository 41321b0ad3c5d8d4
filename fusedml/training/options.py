"""What a pretraining run is asked to do, with defaults that suit the machine."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusedml.models import BertConfig
from fusedml.models.bert.config import PRESETS

_LIMITS = {
    "steps": (1, 10**9),
    "seq_len": (3, 2**15),
    "batch_tokens": (3, 2**24),
    "vocab_size": (16, 2**20),
    "seed": (0, 2**63 - 1),
    "dropout": (0, 0.9),
}
_LEARNING_RATES = {"tiny": 3e-3, "mini": 1.5e-3, "small": 1e-3, "medium": 6e-4, "base": 4e-4}

_ON_CPU = {"preset": "tiny", "steps": 1500, "seq_len": 64, "batch_tokens": 4096, "vocab_size": 8192}
_ON_GPU = {"preset": "mini", "steps": 10_000, "seq_len": 128, "batch_tokens": 32_768, "vocab_size": 30_522}
# The built-in text has under half a million tokens.
_DEMO_ON_CPU = _ON_CPU | {"steps": 1000, "batch_tokens": 2048, "vocab_size": 4096}
_DEMO_ON_GPU = _ON_GPU | {"steps": 2000, "batch_tokens": 8192, "vocab_size": 4096}


@dataclass(frozen=True)
class PretrainOptions:
    paths: list[Path]
    out: Path
    preset: str
    steps: int
    seq_len: int
    batch_tokens: int
    vocab_size: int
    lr: float
    tokenizer: str | None = None
    init: str = "neighbours"
    dropout: float = 0.0
    seed: int = 0

    @classmethod
    def with_defaults(cls, device: torch.device, **given: Any) -> "PretrainOptions":
        """Fills in whatever is missing or None."""
        given = {name: value for name, value in given.items() if value is not None}
        if "tokenizer" in given and "vocab_size" in given:
            raise ValueError("--vocab-size is for training a vocabulary, and --tokenizer brings its own")
        on_cpu, on_gpu = (_ON_CPU, _ON_GPU) if given.get("paths") else (_DEMO_ON_CPU, _DEMO_ON_GPU)
        values: dict[str, Any] = {"paths": [], **(on_gpu if device.type == "cuda" else on_cpu), **given}
        if "batch_tokens" not in given:
            values["batch_tokens"] = max(values["batch_tokens"], values["seq_len"])
        if "seq_len" not in given:
            values["seq_len"] = max(min(values["seq_len"], values["batch_tokens"]), _LIMITS["seq_len"][0])
        values.setdefault("lr", _LEARNING_RATES.get(values["preset"], math.nan))
        return cls(**values)

    def __post_init__(self) -> None:
        for name, choices in (("preset", PRESETS), ("init", ("neighbours", "standard"))):
            if getattr(self, name) not in choices:
                raise ValueError(f"--{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name, (least, most) in _LIMITS.items():
            if not least <= (value := getattr(self, name)) <= most:
                raise ValueError(f"--{name.replace('_', '-')} must be from {least:,} to {most:,}, not {value:,}")
        if not 0 < self.lr <= torch.finfo(torch.float32).max:
            raise ValueError(f"--lr must be a positive number, not {self.lr}")
        if self.batch_tokens < self.seq_len:
            raise ValueError(f"--batch-tokens {self.batch_tokens} cannot hold one --seq-len of {self.seq_len}")

    def check_memory(self, device: torch.device) -> None:
        """Refuses a run that cannot fit. On a CPU it would otherwise be killed without a word."""
        config = BertConfig.preset(self.preset)
        # Backward needs at least 16 values for each token, layer and unit of width.
        values = 16 * config.hidden_size
        if device.type == "cuda":
            itemsize, available = 2, torch.cuda.get_device_properties(device).total_memory
        elif hasattr(os, "sysconf"):
            itemsize, available = 4, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            values += 3 * config.num_attention_heads * self.seq_len if self.dropout else 0
        else:
            return
        needed = self.batch_tokens * config.num_hidden_layers * values * itemsize
        if needed > available:
            raise ValueError(
                f"--batch-tokens {self.batch_tokens:,} needs at least {needed / 2**30:.0f} GiB with "
                f"--preset {self.preset}, and the {device.type} has {available / 2**30:.0f} GiB"
            )
