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
    for (rows, classes, warps), (width, stages) in product(shapes, ((32, 4), (64, 3), (64, 4))):
        tile = {"BLOCK_ROWS": rows, "BLOCK_CLASSES": classes, "BLOCK_WIDTH": width}
        yield tile | {"num_warps": warps, "num_stages": stages}


def _whole_row_products(
    owned: str, stepped: str, steps: tuple[int, ...], **more: tuple[int, ...]
) -> Callable[[dict[str, Any]], Iterator[Settings]]:
    def candidates(size: dict[str, Any]) -> Iterator[Settings]:
        for (rows, warps), rest in product(
            ((64, 4), (64, 8), (128, 8)), list(_grid(**{stepped: steps}, num_stages=(2, 3, 4), **more))
        ):
            yield {owned: rows, "num_warps": warps, **rest}

    return candidates


def _joint_tiles(size: dict[str, Any]) -> Iterator[Settings]:
    for rows, outputs, warps in (64, 128, 4), (64, 256, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8):
        for rest in _grid(BLOCK_FEATURES=(32, 64), num_stages=(3, 4)):
            yield {"BLOCK_ROWS": rows, "BLOCK_OUTPUTS": outputs, "num_warps": warps, **rest}


def _image_tiles(size: dict[str, Any]) -> Iterator[Settings]:
    for elements, warps, run in product((1024, 2048, 4096), (4, 8), (64, 128, 256)):
        positions, channels = (elements // run, run) if size["channels_last"] else (run, elements // run)
        if channels <= 64 or not size["channels_last"]:  # one table entry serves every width from 64 up
            yield {"BLOCK_POSITIONS": positions, "BLOCK_CHANNELS": channels, "num_warps": warps}


def _team_tiles(size: dict[str, Any]) -> Iterator[Settings]:
    for tile in _grid(BLOCK_BATCH=(16, 32, 64), BLOCK_UNITS=(16, 32, 64), BLOCK_DEPTH=(64, 128, 256), num_warps=(4, 8)):
        if tile["BLOCK_BATCH"] <= max(size["batch"], 16) and tile["BLOCK_DEPTH"] <= max(size["units"], 64):
            yield tile | {"num_stages": 3}


def _row_chunks(size: dict[str, Any]) -> Iterator[Settings]:
    return _grid(
        CHUNK=(2048, 8192), BLOCK_ROWS=(128, 256, 512), FEATURES_AT_ONCE=(2, 4, 8), num_warps=(4,), num_stages=(2, 4)
    )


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
# Where a tile holds a sequence's keys, the key gradient's kernel does all of backward.
_SHORT_ATTENTION = [
    size | {"length": length}
    for size in _ATTENTION
    if size["length"] == 256 and size["dim"] <= 64
    for length in (64, 128)
]
_TOY_ATTENTION = {"dim": 16, "heads": 1, "length": 130, "tokens": 130}
_NORMS, _TOY_ROWS = _widths(128, 256, 384, 512, 768, 1024, 2048, 4096), {"width": 32, "tokens": 40}
_MODELS, _FEED_FORWARD = _widths(128, 256, 512, 768), _widths(512, 1024, 1536, 2048, 3072, 4096)
_TOY_EMBEDDING, _TOY_LOSS = _TOY_ROWS | {"sizes": (9,)}, _TOY_ROWS | {"classes": 70}
_CLASSES = [{"classes": classes, "tokens": 2**27 // classes} for classes in (128, 1000, 30522)]
_TOY_CLASSES = {"classes": 600, "tokens": 9}
_BY_QUERIES, _BY_KEYS = _attention("BLOCK_QUERIES", "BLOCK_KEYS"), _attention("BLOCK_KEYS", "BLOCK_QUERIES")
_NARROW, _WIDE = _widths(128, 256), _widths(384, 512, 768)
_TOY_VOCABULARY = {"width": 16, "tokens": 9, "classes": 8192}
_IMAGES: list[dict[str, Any]] = [
    {"channels_last": True},
    {"channels_last": False},
    {"channels_last": False, "side": 7, "channels": 2048},
]
_LAYERS = [{"units": units, "batch": batch} for units, batch in product((128, 256, 512, 1024), (16, 64, 256))]
_TOY_LAYER = {"units": 16, "batch": 2, "tokens": 6}
_BY_FEATURES = _whole_row_products("BLOCK_ROWS", "BLOCK_FEATURES", (32, 64), STRIP=(8, 16, 32))
_BY_UNITS = _whole_row_products("BLOCK_ROWS", "BLOCK_UNITS", (32, 64), STRIP=(16, 32))
_BY_OUTPUTS = _whole_row_products("BLOCK_ROWS", "BLOCK_OUTPUTS", (32, 64))
_BY_CLASSES = _whole_row_products("BLOCK_ROWS", "BLOCK_CLASSES", (32, 64, 128))
_BY_ROWS = _whole_row_products("BLOCK_CLASSES", "BLOCK_ROWS", (32, 64, 128))

# By the name of the kernel's `Tunable`, less its `_settings`.
SEARCHES = {
    "attention_forward": Search("attention", "attention_forward", _ATTENTION, _TOY_ATTENTION, _BY_QUERIES),
    "attention_query_gradient": Search(
        "attention", "attention_query_gradient", _ATTENTION, _TOY_ATTENTION, _BY_QUERIES
    ),
    "attention_key_gradient": Search(
        "attention", "attention_key_gradient", _ATTENTION + _SHORT_ATTENTION, _TOY_ATTENTION, _BY_KEYS
    ),
    "layer_norm_forward": Search("layer_norm", "layer_norm_forward", _NORMS, _TOY_ROWS, _whole_rows),
    "layer_norm_backward": Search("layer_norm", "layer_norm_backward", _NORMS, _TOY_ROWS, _whole_rows),
    "bias_activation_forward": Search("bias_activation", "bias_activation_forward", _FEED_FORWARD, _TOY_ROWS, _strips),
    "bias_activation_backward": Search(
        "bias_activation", "bias_activation_backward", _FEED_FORWARD, _TOY_ROWS, _strips
    ),
    "joint_linear": Search("joint_linear", "joint_linear", _NARROW, _TOY_ROWS, _joint_tiles),
    "joint_linear_backward": Search("joint_linear", "joint_linear_backward", _NARROW, _TOY_ROWS, _BY_OUTPUTS),
    "linear_norm_forward": Search("linear_norm", "linear_norm_forward", _NARROW, _TOY_ROWS, _BY_FEATURES),
    "linear_norm_backward": Search("linear_norm", "linear_norm_backward", _NARROW, _TOY_ROWS, _BY_FEATURES),
    "feed_forward": Search("feed_forward", "feed_forward", _NARROW, _TOY_ROWS, _BY_UNITS),
    "feed_forward_backward": Search("feed_forward", "feed_forward_backward", _NARROW, _TOY_ROWS, _BY_UNITS),
    "logit_mixture": Search("linear_cross_entropy", "logit_statistics", _NARROW, _TOY_VOCABULARY, _BY_CLASSES),
    "class_gradient": Search("linear_cross_entropy", "class_gradient", _NARROW, _TOY_VOCABULARY, _BY_ROWS),
    "batch_norm": Search(
        "batch_norm", "batch_norm_sums", _IMAGES, _IMAGES[0] | {"tokens": 98, "channels": 4, "side": 7}, _image_tiles
    ),
    "recurrence_forward": Search("recurrence", "recurrence_forward", _LAYERS, _TOY_LAYER, _team_tiles),
    "recurrence_backward": Search("recurrence", "recurrence_backward", _LAYERS, _TOY_LAYER, _team_tiles),
    "histogram": Search("trees", "histogram", [{}], {"tokens": 70, "features": 2}, _row_chunks),
    "embedding_forward": Search("embedding", "embedding_forward", _MODELS, _TOY_EMBEDDING, _whole_rows),
    "embedding_backward": Search("embedding", "embedding_backward", _MODELS, _TOY_EMBEDDING, _whole_rows),
    "linear_cross_entropy_forward": Search("linear_cross_entropy", "logit_statistics", _WIDE, _TOY_LOSS, _logit_tiles),
    "linear_cross_entropy_backward": Search("linear_cross_entropy", "logit_gradient", _WIDE, _TOY_LOSS, _logit_tiles),
    "cross_entropy": Search("cross_entropy", "cross_entropy_forward", _CLASSES, _TOY_CLASSES, _class_tiles),
    "optimizer_step": Search(
        "optimizer_step",
        "optimizer_step",
        [{}],
        {"tokens": 3000},
        lambda _: _grid(BLOCK=(1024, 2048, 4096), num_warps=(4, 8)),
    ),
}
