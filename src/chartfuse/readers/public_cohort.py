"""`chartfuse.Cohort`: the public constructor, which reads a cohort from files or frames."""

from pathlib import Path
from typing import Any

from chartfuse import cohort
from chartfuse.readers.builder.cohort_builder import read_every_encounter
from chartfuse.readers.settings import DataSettings


class _MatchesEveryCohort(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cohort.Cohort)


# Reading lives in a subclass so that `chartfuse.cohort` imports no reader. It is never
# instantiated: `dataclasses.replace` and `pickle` need the constructor of the dataclass.
class Cohort(cohort.Cohort, metaclass=_MatchesEveryCohort):
    """The encounters of a study, with what was known about each at its prediction time.

    `encounters` and `keys` are the keys of a study's [data] table. A table is given as a path,
    relative to the working directory, or as a pandas or Polars frame.

    The cohort's own tables are Polars frames, sorted by `row`, the encounter's index, and then by
    `time`. A table that the study does not have is empty.
    """

    def __new__(cls, encounters: Any = None, **keys: Any) -> Any:
        data = DataSettings.parse({"encounters": encounters, **keys}, "Cohort")
        return read_every_encounter(data, Path.cwd())

    def __init__(self, encounters: Any = None, **keys: Any) -> None:
        """Declare the signature for type checkers. `__new__` returns the finished cohort."""
