"""The tables of a study, their schema, and the only code that applies the prediction time."""

from chartfuse.cohort.cohort import Cohort

__all__ = ["Cohort"]
