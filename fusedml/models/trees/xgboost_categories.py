"""The `cats` of XGBoost's JSON model, by which it matches a frame's categories to their codes by name.

XGBoost cuts a column's UTF-8 at offsets that count characters. So outside ASCII the names that it stores, and compares
with a frame's, are not the true ones.
"""

from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any

import numpy as np

from fusedml.models.trees.inputs import Categories

# XGBoost's numbers for the types of integer that it can save.
_TYPE_NUMBERS: dict[type, int] = {np.int8: 9, np.uint8: 10, np.int16: 11, np.int32: 13, np.int64: 15}
_TYPES = {number: kind for kind, number in _TYPE_NUMBERS.items()}


def encode(categories: Categories | None) -> dict[str, Any]:
    columns = [_encoded_column(each or []) for each in categories or ()]
    return {
        "enc": [encoding for encoding, _ in columns],
        "feature_segments": list(accumulate((len(names) for _, names in columns), initial=0)) if columns else [],
        "sorted_idx": [index for _, names in columns for index in sorted(range(len(names)), key=names.__getitem__)],
    }


def _encoded_column(values: list[Any]) -> tuple[dict[str, Any], list[Any]]:
    """Also the names that XGBoost compares. A column of a type that it does not take is named by its codes."""
    if all(isinstance(value, str) for value in values):
        offsets = list(accumulate(map(len, values), initial=0)) if values else []
        text = "".join(values).encode()[: sum(map(len, values))]
        return {"offsets": offsets, "values": np.frombuffer(text, np.int8).tolist()}, _cut(text, offsets)
    numbers = list(map(int, values)) if _are_integers(values) else list(range(len(values)))
    return {"type": _TYPE_NUMBERS.get(type(values[0]), _TYPE_NUMBERS[np.int64]), "values": numbers}, numbers


def has_true_names(cats: dict[str, Any]) -> bool:
    return all(_text_of(column).isascii() for column in cats.get("enc", ()) if "offsets" in column)


def decode(cats: dict[str, Any], true_names: Categories | None) -> Categories | None:
    columns = cats.get("enc", ())
    found = list(true_names or map(_decoded_column, columns))
    for index, column in enumerate(columns):
        if (kind := _TYPES.get(column.get("type"))) and (values := found[index]) and _are_integers(values):
            found[index] = list(map(kind, values))
    return found or None


def _decoded_column(column: dict[str, Any]) -> list[Any] | None:
    if "offsets" in column:
        return [name.decode() for name in _cut(_text_of(column), column["offsets"])] or None
    return column["values"] or None


def _are_integers(values: list[Any]) -> bool:
    return all(isinstance(each, Integral) and not isinstance(each, bool) and abs(int(each)) < 2**63 for each in values)


def _text_of(column: dict[str, Any]) -> bytes:
    return bytes(value % 256 for value in column["values"])


def _cut(text: bytes, offsets: list[int]) -> list[bytes]:
    return [text[start:end] for start, end in pairwise(offsets)]
