"""Generated tables for the trees."""

import numpy as np
import pandas as pd


def table(rows, seed=0):
    """Few enough values in each column for each to have its own bin, and some missing."""
    rng = np.random.default_rng(seed)
    x = rng.integers(-10, 10, (rows, 4)).astype(np.float32) / 4
    y = x[:, 0] + x[:, 1] * x[:, 2] + rng.normal(size=rows)
    x[rng.random(rows) < 0.2 + 0.2 * (y > 1), 1] = np.nan
    return x, y


def frame(rows, seed=0):
    x, y = table(rows, seed)
    rng = np.random.default_rng(seed + 1)
    codes = rng.integers(-1, 40, rows)
    columns = {
        "first": x[:, 0] + rng.random(rows),
        "zweite Größe": x[:, 1],
        "third": pd.array(4 * x[:, 2], dtype="Int64"),
        "kind": pd.Categorical.from_codes(codes, [f"kind {99 - index}" for index in range(40)]),
        "number": pd.Categorical(codes % 3 * 7),
    }
    return pd.DataFrame(columns), y + 2 * np.sin(codes)
