"""Reading files, frames, SQL queries and standard sources into a `Cohort`.

`tables` and `standards` open a `Source`, and `builder` converts it to a cohort.
"""

from chartfuse.readers.builder.cohort_builder import read_cohort
from chartfuse.readers.builder.scoring import read_for_scoring
from chartfuse.readers.public_cohort import Cohort
from chartfuse.readers.settings import DataSettings

__all__ = ["Cohort", "DataSettings", "read_cohort", "read_for_scoring"]
