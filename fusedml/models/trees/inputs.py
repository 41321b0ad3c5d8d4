"""From arrays, frames and tensors to float32 tensors, through scikit-learn's validation."""

import warnings
from typing import Any

import numpy as np
import torch
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_array, column_or_1d, validate_data
from torch import Tensor

from fusedml.functional.trees import MOST_ROWS
from fusedml.models.trees.binning import MOST_CATEGORIES

Categories = list[list[Any] | None]  # for each feature; None if it is a number


def device_for(requested: Any, x: Any) -> torch.device:
    if requested is None:
        return x.device if isinstance(x, Tensor) else torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device("cuda" if requested == "gpu" else requested)
    except RuntimeError as error:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {requested!r}") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {requested!r}, and this machine has {torch.cuda.device_count()} GPU(s)")
    return device


def categories_in(x: Any) -> Categories | None:
    """A frame's categories, in its own order, so that their codes are the frame's."""
    if not hasattr(x, "iloc") or x.ndim != 2:
        return None
    found: Categories = []
    for name, dtype in x.dtypes.items():
        if dtype.name == "str" or dtype.name.startswith("string"):
            raise ValueError(f"column {name!r} holds text; make it a category with astype('category')")
        if dtype.kind in "Mm":
            raise ValueError(f"column {name!r} holds times; make it numbers, as with astype('int64')")
        if dtype.name == "category" and len(dtype.categories) > MOST_CATEGORIES:
            raise ValueError(
                f"column {name!r} has {len(dtype.categories):,} categories, and the most is {MOST_CATEGORIES}"
            )
        found.append(_listed(dtype.categories) if dtype.name == "category" else None)
    return found if any(each is not None for each in found) else None


def _listed(categories: Any) -> list[Any]:
    """Integers keep their width, since XGBoost refuses a frame whose categories have another than the model's."""
    values = categories.to_numpy()
    return list(values) if values.dtype.kind in "iu" else list(map(as_plain, categories))


def as_plain(value: Any) -> Any:
    """As JSON can hold it."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, (str, int, float)) else str(value)


def features(estimator: Any, x: Any, categories: Categories | None, device: torch.device, reset: bool) -> Tensor:
    if isinstance(x, Tensor):
        if x.ndim != 2 or not x.numel() or x.is_complex() or x.layout != torch.strided:
            raise ValueError(f"X must be a dense, real matrix with a row and a column, not {x.dtype} {list(x.shape)}")
        validate_data(estimator, np.empty((0, x.shape[1])), reset=reset, skip_check_array=True)
    else:
        if hasattr(x, "iloc") and x.ndim == 2:
            validate_data(estimator, x, reset=reset, skip_check_array=True)  # the columns, before any is encoded
            x = _encoded(x, categories or [None] * x.shape[1])
        with np.errstate(over="ignore"):  # past float32's range a value is infinite, which is allowed
            x = validate_data(estimator, x, reset=reset, dtype=np.float32, ensure_all_finite=False)
    if len(x) > MOST_ROWS:
        raise ValueError(f"X has {len(x):,} rows, and the most is {MOST_ROWS:,}")
    x = _on(device, x)
    for index, known in enumerate(categories or ()):
        if known is not None and ((x[:, index] < 0) | (x[:, index] >= len(known))).any():
            raise ValueError(f"column {index} is a category: pass a frame, or its codes from 0 to {len(known) - 1}")
    return x


def _encoded(frame: Any, categories: Categories) -> Any:
    """Category columns become their codes in training. One that training did not see is missing."""
    encoded = frame.copy(deep=False)
    for index, known in enumerate(categories):
        column = frame.iloc[:, index]
        if known is not None:
            column, code_of = column.astype("category").cat, {value: code for code, value in enumerate(known)}
            codes = np.array([*(code_of.get(as_plain(each), np.nan) for each in column.categories), np.nan], np.float32)
            kinds = [{isinstance(as_plain(each), str) for each in values} for values in (column.categories, known)]
            if all(kinds) and kinds[0].isdisjoint(kinds[1]):
                raise ValueError(
                    f"column {frame.columns[index]!r} has {as_plain(column.categories[0])!r}, "
                    f"and in training had another type, as in {as_plain(known[0])!r}"
                )
            encoded.isetitem(index, codes[column.codes])
        elif column.dtype.name == "category":
            raise ValueError(f"column {frame.columns[index]!r} is a category, and was a number in training")
    return encoded


def _on(device: torch.device, values: Any) -> Tensor:
    if not isinstance(values, Tensor):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing writes to it
            values = torch.from_numpy(values if min(values.strides, default=0) >= 0 else values.copy())
    return values.detach().to(device, torch.float32)


def vector(estimator: Any, y: Any, rows: int) -> Any:
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None")
    if isinstance(y, Tensor) and y.shape[1:] in ((), (1,)) and y.ndim:
        y = y.detach().flatten()
        if not y.isfinite().all():
            raise ValueError("Input y contains NaN or infinity")
    else:
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
    if len(y) != rows:
        raise ValueError(f"Found input variables with inconsistent numbers of samples: X has {rows} and y has {len(y)}")
    return y


def numbers(y: Any, device: torch.device) -> Tensor:
    with np.errstate(over="ignore"):
        values = _on(device, y if isinstance(y, Tensor) else y.astype(np.float32))
    if not values.isfinite().all():
        raise ValueError("Input y contains NaN, infinity or a value too large for float32")
    return values


def classes_and_codes(y: Any, device: torch.device) -> tuple[np.ndarray, Tensor]:
    if isinstance(y, Tensor):
        found, codes = y.unique(return_inverse=True)
        classes = (found.float() if found.dtype == torch.bfloat16 else found).cpu().numpy()
    else:
        try:
            classes = np.unique(y)
        except TypeError as error:
            raise ValueError(f"y has missing labels, or labels of several types: {error}") from error
        codes = torch.from_numpy(np.searchsorted(classes, y))
    check_classification_targets(np.resize(classes, min(len(y), 3 * len(classes))))
    return classes, codes.to(device)


def weights(sample_weight: Any, rows: int, device: torch.device) -> Tensor | None:
    if sample_weight is None:
        return None
    if not (isinstance(sample_weight, Tensor) and sample_weight.shape == (rows,)):
        sample_weight = _check_sample_weight(sample_weight, np.empty((rows, 0)), dtype=np.float32)
    values = _on(device, sample_weight)
    if not (values.isfinite() & (values >= 0)).all():
        raise ValueError("sample_weight holds a negative value, NaN or an infinity")
    if not values.any():
        raise ValueError("Sample weights must contain at least one non-zero number")
    return values
