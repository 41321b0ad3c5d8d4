"""The `cats` of XGBoost's JSON model, by which it matches a frame's categories to their codes by name."""

from itertools import accumulate, chain, pairwise
from numbers import Integral
from typing import Any

import numpy as np

from fusedml.models.trees.inputs import Categories

# XGBoost's numbers for the types of integer.
_TYPES = dict(enumerate((np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64), start=9))
_TYPE_NUMBERS: dict[type, int] = {kind: number for number, kind in _TYPES.items()}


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
        names = [np.frombuffer(value.encode(), np.int8).tolist() for value in values]  # it sorts bytes as signed
        offsets = list(accumulate(map(len, names), initial=0)) if names else []
        return {"offsets": offsets, "values": list(chain.from_iterable(names))}, names
    numbers = list(map(int, values)) if _are_integers(values) else list(range(len(values)))
    return {"type": _TYPE_NUMBERS.get(type(values[0]), _TYPE_NUMBERS[np.int64]), "values": numbers}, numbers


def has_true_names(cats: dict[str, Any], version: list[int]) -> bool:
    """Before 3.4, XGBoost cut a column's UTF-8 at offsets that count characters."""
    return version >= [3, 4] or all(_text_of(column).isascii() for column in cats.get("enc", ()) if "offsets" in column)


def decode(cats: dict[str, Any], true_names: Categories | None) -> Categories | None:
    columns = cats.get("enc", ())
    found = list(true_names or map(_decoded_column, columns))
    for index, column in enumerate(columns):
        if (kind := _TYPES.get(column.get("type"))) and (values := found[index]) and _are_integers(values):
            found[index] = list(map(kind, values))
    return found or None


def _decoded_column(column: dict[str, Any]) -> list[Any] | None:
    if "offsets" in column:
        text = _text_of(column)
        return [text[start:end].decode() for start, end in pairwise(column["offsets"])] or None
    return column["values"] or None


def _are_integers(values: list[Any]) -> bool:
    return all(isinstance(each, Integral) and not isinstance(each, bool) and abs(int(each)) < 2**63 for each in values)


def _text_of(column: dict[str, Any]) -> bytes:
    return bytes(value % 256 for value in column["values"])
