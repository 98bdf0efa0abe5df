"""The words of cues.toml."""

import tomllib
from importlib import resources

_TABLES = tomllib.loads(resources.files(__package__).joinpath("cues.toml").read_text("utf-8"))

UNIT_NAMES = {
    spelling: spellings[0]
    for spellings in map(str.split, _TABLES.pop("units").splitlines())
    for spelling in spellings
}
"""The canonical name of each spelling of a unit."""
CUES = {name: frozenset(words.split()) for name, words in _TABLES.items()}
