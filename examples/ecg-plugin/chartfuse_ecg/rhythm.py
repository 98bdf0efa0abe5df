"""The rate and regularity of each encounter's latest ECG."""

import numpy as np

from chartfuse import Cohort, InputError


def compute_rhythms(cohort: Cohort) -> np.ndarray:
    """Return two columns for each encounter of `cohort`, which are NaN if it has no ECG.

    They are the beats per minute, and the coefficient of variation of the R-R intervals.
    """
    rhythms = np.full((len(cohort), 2), np.nan)
    if "ecg" not in cohort.modalities:
        return rhythms
    if "rr" not in cohort.extras["ecg"].columns:
        raise InputError("data.extras.ecg needs the column rr: R-R intervals in ms.")
    for row, cell in cohort.extras["ecg"].select("row", "rr").drop_nulls().iter_rows():
        try:
            intervals = np.array(cell.split(), dtype=float)
        except ValueError:
            raise InputError("data.extras.ecg: rr must be numbers separated by spaces.") from None
        rhythms[row] = 60_000 / intervals.mean(), intervals.std() / intervals.mean()
    return rhythms
