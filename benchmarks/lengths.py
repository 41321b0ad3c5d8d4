"""Sequence lengths drawn from histograms of real text."""

import json
import random
from pathlib import Path


def sample_lengths(source: str, count: int, seed: int = 0) -> list[int]:
    histogram = json.loads(Path(__file__).with_suffix(".json").read_text())[source]["count_by_length"]
    return random.Random(seed).choices(range(len(histogram)), histogram, k=count)
