"""What the tuner tries: for each tunable kernel, the problems to tune on and the settings to choose among."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

from fusedml.kernels.launch import power_of_two
from fusedml.kernels.settings import Settings


class Search(NamedTuple):
    workload: str  # in tests/support/workloads.py
    kernel: str
    sizes: list[dict[str, Any]]
    toy_size: dict[str, Any]
    candidates: Callable[[dict[str, Any]], Iterator[Settings]]


def _grid(**options: tuple[int, ...]) -> Iterator[Settings]:
    return (dict(zip(options, values, strict=True)) for values in product(*options.values()))


def _attention(owned: str, stepped: str) -> Callable[[dict[str, Any]], Iterator[Settings]]:
    def candidates(size: dict[str, Any]) -> Iterator[Settings]:
        for (tokens, warps), step, stages in product(((64, 4), (128, 4), (128, 8)), (32, 64, 128), (2, 3)):
            yield {owned: tokens, stepped: step, "num_warps": warps, "num_stages": stages}

    return candidates


def _whole_rows(size: dict[str, Any]) -> Iterator[Settings]:
    cols = power_of_two(size["width"])
    for warps, per_thread in product((2, 4, 8, 16), (8, 16, 32)):
        if rows := 32 * warps * per_thread // cols:
            yield {"BLOCK_ROWS": rows, "BLOCK_COLS": cols, "num_warps": warps}


def _strips(size: dict[str, Any]) -> Iterator[Settings]:
    return _grid(BLOCK_ROWS=(4, 8, 16), BLOCK_COLS=(256, 512), num_warps=(4, 8))


def _logit_tiles(size: dict[str, Any]) -> Iterator[Settings]:
    shapes = (64, 128, 4), (128, 64, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8), (256, 128, 8)
    # A step as wide as the model keeps the hidden states in shared memory across the classes.
    steps = [(32, 4), (64, 3), (64, 4)] + [(size["width"], 2)] * (size["width"] in (128, 256))
    for (rows, classes, warps), (width, stages) in product(shapes, steps):
        tile = {"BLOCK_ROWS": rows, "BLOCK_CLASSES": classes, "BLOCK_WIDTH": width}
        yield tile | {"num_warps": warps, "num_stages": stages}


def _class_tiles(size: dict[str, Any]) -> Iterator[Settings]:
    for elements, warps in product((1024, 2048, 4096, 8192), (4, 8)):
        classes = min(power_of_two(size["classes"]), elements)
        yield {"BLOCK_ROWS": elements // classes, "BLOCK_CLASSES": classes, "num_warps": warps}


def _widths(*widths: int) -> list[dict[str, Any]]:
    return [{"width": width} for width in widths]


_ATTENTION = [
    {"dim": dim, "heads": 768 // dim, "length": length, "dropout": dropout, "tokens": 16384}
    for dim, length, dropout in product((32, 64, 128), (256, 2048), (0.0, 0.1))
]
_TOY_ATTENTION = {"dim": 16, "heads": 1, "length": 70, "tokens": 70}
_NORMS, _TOY_ROWS = _widths(128, 256, 384, 512, 768, 1024, 2048, 4096), {"width": 32, "tokens": 40}
_MODELS, _FEED_FORWARD = _widths(128, 256, 512, 768), _widths(512, 1024, 1536, 2048, 3072, 4096)
_TOY_EMBEDDING, _TOY_LOSS = _TOY_ROWS | {"sizes": (9,)}, _TOY_ROWS | {"classes": 70}
_CLASSES = [{"classes": classes, "tokens": 2**27 // classes} for classes in (128, 1000, 30522)]
_TOY_CLASSES = {"classes": 600, "tokens": 9}
_BY_QUERIES, _BY_KEYS = _attention("BLOCK_QUERIES", "BLOCK_KEYS"), _attention("BLOCK_KEYS", "BLOCK_QUERIES")

# By the name of the kernel's `Tunable`, less its `_settings`.
SEARCHES = {
    "attention_forward": Search("attention", "attention_forward", _ATTENTION, _TOY_ATTENTION, _BY_QUERIES),
    "attention_query_gradient": Search(
        "attention", "attention_query_gradient", _ATTENTION, _TOY_ATTENTION, _BY_QUERIES
    ),
    "attention_key_gradient": Search("attention", "attention_key_gradient", _ATTENTION, _TOY_ATTENTION, _BY_KEYS),
    "layer_norm_forward": Search("layer_norm", "layer_norm_forward", _NORMS, _TOY_ROWS, _whole_rows),
    "layer_norm_backward": Search("layer_norm", "layer_norm_backward", _NORMS, _TOY_ROWS, _whole_rows),
    "bias_activation_forward": Search("bias_activation", "bias_activation_forward", _FEED_FORWARD, _TOY_ROWS, _strips),
    "bias_activation_backward": Search(
        "bias_activation", "bias_activation_backward", _FEED_FORWARD, _TOY_ROWS, _strips
    ),
    "embedding_forward": Search("embedding", "embedding_forward", _MODELS, _TOY_EMBEDDING, _whole_rows),
    "embedding_backward": Search("embedding", "embedding_backward", _MODELS, _TOY_EMBEDDING, _whole_rows),
    "linear_cross_entropy_forward": Search(
        "linear_cross_entropy", "logit_statistics", _MODELS, _TOY_LOSS, _logit_tiles
    ),
    "linear_cross_entropy_backward": Search("linear_cross_entropy", "logit_gradient", _MODELS, _TOY_LOSS, _logit_tiles),
    "cross_entropy": Search("cross_entropy", "cross_entropy_forward", _CLASSES, _TOY_CLASSES, _class_tiles),
    "adamw": Search(
        "adamw", "adamw", [{}], {"tokens": 3000}, lambda _: _grid(BLOCK=(1024, 2048, 4096), num_warps=(4, 8))
    ),
}
