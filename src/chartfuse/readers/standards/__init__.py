"""Readers of standard sources. To add one, write a module here and register it in `_MODULES`.

The module defines two functions:

- `matches_format(path, files) -> bool` tests the directory or archive `path`, which has `files`.
- `open_source(path, data, study_directory) -> Source` opens it with the settings `data`. Its
  encounters have the columns id, patient, start, end, death, age and sex.
"""

import importlib
from types import ModuleType

_MODULES = {"omop": "omop", "mimic-iv": "mimic", "meds": "meds", "fhir": "fhir"}
FORMATS = tuple(_MODULES)
"""The values of `data.format`, in the order in which `init` tries them."""


def import_reader(format_name: str) -> ModuleType:
    """Import and return the module that reads `format_name`, which is one of FORMATS."""
    return importlib.import_module(f"{__name__}.{_MODULES[format_name]}")
