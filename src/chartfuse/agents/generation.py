"""The record of one generated text, and sequences of such records that use little memory."""

import json
import weakref
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from chartfuse.engines.chat_format import Chat
from chartfuse.runtime.storage import annotate_disk_errors

_MAX_BYTES_IN_MEMORY = 2**25


@dataclass(frozen=True)
class Generation:
    """The `text` that `agent` generated for the encounter `row`, in reply to `messages`."""

    row: int
    agent: str
    messages: Chat
    text: str
    prompt_tokens: int
    new_tokens: int
    source: str = ""
    """The part of the chart that the agent read."""
    image: str | None = None
    """The path of the image that the agent read."""
    reply: str | None = None
    """The model's whole reply, if `text` has only the sentences that the chart supports."""
    dropped: tuple[str, ...] = ()
    """The sentences of `reply` that the chart does not support."""

    @property
    def is_copied(self) -> bool:
        """Whether `text` is `source` itself, which was too short to need a model's summary."""
        return bool(self.source) and not self.messages


@dataclass(frozen=True)
class ReindexedGenerations(Sequence[Generation]):
    """A lazy view of the `generations` of `cohort.take(rows)`, with the rows of `cohort`."""

    generations: Sequence[Generation]
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.generations)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(ReindexedGenerations(self.generations[index], self.rows))
        generation = self.generations[index]
        return replace(generation, row=int(self.rows[generation.row]))


class Transcript(Sequence[Generation]):
    """An append-only sequence that spools to an unnamed file in `directory` once it is large."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._offsets = directory, array("q", [0])
        self._file = SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY, dir=str(directory))  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def extend(self, generations: Iterable[Generation]) -> None:
        """Append `generations`."""
        with annotate_disk_errors(self._directory):
            self._file.seek(self._offsets[-1])
            for generation in generations:
                size = self._file.write(json.dumps(vars(generation)).encode())
                self._offsets.append(self._offsets[-1] + size)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        if isinstance(index, range):
            return [self[item_index] for item_index in index]
        self._file.seek(self._offsets[index])
        size = self._offsets[index + 1] - self._offsets[index]
        fields = json.loads(self._file.read(size))
        return Generation(**fields | {"dropped": tuple(fields["dropped"])})

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty tuple: a fit on a worker does not read the chats."""
        return tuple, ()
