"""Atomic, owner-only writes, and the lock on an output directory."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from chartfuse.runtime.errors import InputError

MODELS_DIRECTORY = "models"
STATE_DIRECTORY = "run-state"
"""In an output directory: what later commands need to add to its results or to check overlap."""
_TEMPORARY_PREFIX = ".partial-"


@contextmanager
def write_atomically(path: Path, *, private: bool = True) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `path` once it is complete.

    If `path` is a symbolic link, its target is replaced. `private` limits access to the owner.
    """
    if path.is_char_device() or path.is_fifo():
        # A rename would replace the device node, such as /dev/stdout, with a regular file.
        yield path
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        annotate_disk_errors(path),
        tempfile.TemporaryDirectory(None, _TEMPORARY_PREFIX, target.parent) as temporary_directory,
    ):
        temporary_path = Path(temporary_directory, target.name)
        yield temporary_path
        for entry in [temporary_path, *temporary_path.rglob("*")]:
            if private:
                entry.chmod(0o700 if entry.is_dir() else 0o600)
            if entry.is_file():
                with entry.open("rb+") as file:
                    os.fsync(file.fileno())
        if temporary_path.is_dir() and target.is_dir():
            shutil.move(target, Path(temporary_directory, f"{target.name}.old"))
        temporary_path.replace(target)


@contextmanager
def annotate_disk_errors(path: Path) -> Iterator[None]:
    """Name `path` in an out-of-space error, which otherwise names no file or a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            hint = "Free some space and run again: finished work is kept."
            raise OSError(error.errno, f"{error.strerror}. {hint}", str(path)) from None
        raise


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create an output `directory`, lock it, and delete the temporary files of a crashed run."""
    from filelock import FileLock, Timeout

    directory.resolve().mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError(
            f"Another run is writing to {directory}. Wait for it, or choose another --out."
        ) from None
    with lock:
        # Other subdirectories may be the output directories of runs in progress.
        for pattern in ("", f"{MODELS_DIRECTORY}/", f"{STATE_DIRECTORY}/**/"):
            for orphan in list(directory.glob(f"{pattern}{_TEMPORARY_PREFIX}*")):
                shutil.rmtree(orphan, ignore_errors=True)
        yield
