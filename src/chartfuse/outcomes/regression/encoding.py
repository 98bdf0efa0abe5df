"""Numbers as the int64 codes of `Targets.y`.

A code is the bit pattern of a float64, so no precision is lost. That of `UNKNOWN`, -1, is a NaN.
"""

import numpy as np


def encode_numbers(values: np.ndarray) -> np.ndarray:
    """Return the code of each of `values`; -1 for NaN."""
    values = np.asarray(values, dtype=np.float64)
    return np.where(np.isnan(values), -1, values.view(np.int64))


def decode_numbers(y: np.ndarray) -> np.ndarray:
    """Return the number of each code in `y`; NaN for -1."""
    return np.asarray(y, dtype=np.int64).view(np.float64)
