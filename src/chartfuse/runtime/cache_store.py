"""The cache's files: an SQLite index over one append-only file, read through a memory map."""

import json
import mmap
import re
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from chartfuse.runtime.errors import InputError
from chartfuse.runtime.progress import log
from chartfuse.runtime.storage import annotate_disk_errors

FORMAT_VERSION = 1
_ENTRY_HEADER = re.compile(rb"\n#entry ([!-~]+) (\d{1,18}) (\d{1,10}) ([ -~]*)\n")
"""The key, size, checksum and layout that precede each value, from which the index is rebuilt."""
_ALIGNMENT = 16
_INSERT = "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?)"
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class CacheConnection:
    """An open `index` of a `CacheStore`, with the file of values at `values_path`."""

    def __init__(self, index: sqlite3.Connection, values_path: Path) -> None:
        self._index, self._values_path = index, values_path

    def read(self, keys: Sequence[str]) -> dict[str, tuple[str, memoryview]]:
        """Return the layout and the bytes of each of `keys` that has an intact value."""
        entries = self._index.execute(
            # A corrupt cell may have any type. After the cast, its checksum fails.
            "SELECT key, layout || '', CAST(start AS INT), CAST(size AS INT), checksum FROM entries"
            " WHERE key IN (SELECT value FROM json_each(?)) AND layout || start || size NOT NULL",
            [json.dumps(list(keys))],
        ).fetchall()
        view = _map_file(self._values_path)
        return {
            key: (layout, view[start : start + size])
            for key, layout, start, size, checksum in entries
            if zlib.crc32(view[start : start + size], zlib.crc32(layout.encode())) == checksum
        }

    def write(self, batch: Mapping[str, tuple[str, bytes]]) -> None:
        """Store `batch`, which maps each key to a layout and bytes, in one transaction."""
        # The index's write lock also keeps other processes from appending to the values.
        self._index.execute("BEGIN IMMEDIATE")
        with (
            annotate_disk_errors(self._values_path),
            self._index,
            self._values_path.open("ab") as file,
        ):
            for key, (layout, data) in batch.items():
                checksum = zlib.crc32(data, zlib.crc32(layout.encode()))
                file.write(f"\n#entry {key} {len(data)} {checksum} {layout}\n".encode())
                file.write(bytes(_align_offset(file.tell()) - file.tell()))
                self._index.execute(_INSERT, [key, layout, file.tell(), len(data), checksum])
                file.write(data)


class CacheStore:
    """Bytes by key, in `directory`. Each value has a layout string that says how to decode it.

    A value that fails its checksum is treated as missing, and a corrupt index is rebuilt from the
    values. Several processes may share a directory.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._index_path = directory / f"index-v{FORMAT_VERSION}.sqlite"
        self._values_path = directory / f"values-v{FORMAT_VERSION}.bin"
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in (self._index_path, self._values_path):
            path.touch(mode=0o600)
        with self._translate_errors():
            if not self._is_index_valid():
                self._rebuild_index()

    @contextmanager
    def connect(self) -> Iterator[CacheConnection]:
        """Yield a connection. A database error in the block becomes an `InputError`."""
        with self._translate_errors(), self._open_index() as index:
            yield CacheConnection(index, self._values_path)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"The cache in {self.directory} cannot be used: {error}. If the disk is full, free "
                "some space. Then run again: finished work is kept."
            ) from error

    def _is_index_valid(self) -> bool:
        if self._values_path.stat().st_size and not self._index_path.stat().st_size:
            return False
        try:
            with self._open_index() as index:
                index.execute("SELECT key, layout, start, size, checksum FROM entries LIMIT 0")
                return bool(index.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",))
        except UnicodeError:  # SQLite's message quotes the corrupt schema.
            return False
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF in _CORRUPTION_CODES:
                return False
            raise

    def _rebuild_index(self) -> None:
        log.warning("The index of the cache in %s is damaged, and is rebuilt.", self.directory)
        for path in self.directory.glob(f"{self._index_path.name}*"):
            path.unlink(missing_ok=True)
        self._index_path.touch(mode=0o600)
        entries = (
            (
                match[1].decode(),
                match[4].decode(),
                _align_offset(match.end()),
                *map(int, match.group(2, 3)),
            )
            for match in _ENTRY_HEADER.finditer(_map_file(self._values_path))
        )
        with self._open_index() as index, index:
            index.execute("BEGIN IMMEDIATE")
            index.executemany(_INSERT, entries)

    @contextmanager
    def _open_index(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self._index_path, timeout=600, isolation_level=None)) as index:
            index.text_factory = lambda text: text.decode(errors="replace")
            # Checksums detect partial writes after a power failure, so commits need no fsync.
            index.execute("PRAGMA journal_mode = WAL")
            index.execute("PRAGMA synchronous = NORMAL")
            index.execute(
                "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, layout TEXT,"
                " start INTEGER, size INTEGER, checksum INTEGER) WITHOUT ROWID"
            )
            yield index


def _map_file(path: Path) -> memoryview:
    if not path.stat().st_size:
        return memoryview(b"")
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _align_offset(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
