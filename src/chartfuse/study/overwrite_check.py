"""The check that every command makes before any work: no output may overwrite an input."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import get_args
from urllib.parse import urlsplit

from chartfuse.cohort import Cohort
from chartfuse.engines.agent_settings import AGENT_NAMES
from chartfuse.engines.settings import Role
from chartfuse.methods.saving import get_hashes_path, is_model
from chartfuse.readers.settings import TableSettings
from chartfuse.readers.tables import is_table
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import Settings
from chartfuse.runtime.storage import MODELS_DIRECTORY, STATE_DIRECTORY
from chartfuse.study.output_files import RESULT_FILES
from chartfuse.study.study_file import Study

_PREDICTIONS_HEADER = b"id,label,predicted,class,probability"
_EXPORT_COLUMN = b"predicted_boolean_probability"
_FOOTER_BYTES = 4096


def check_outputs(
    outputs: Iterable[Path], inputs: Iterable[object], *, results_directory: Path | None = None
) -> None:
    """Raise InputError if writing a file of `outputs` would damage an input or earlier results.

    Files are compared by inode, so symbolic links, hard links and letter case make no difference.

    Args:
        outputs: The files that the command will write or delete.
        inputs: Paths of files or directories, a `Study` for all that it names, a `Cohort` for its
            images. Other objects, such as data frames, have no files and are ignored.
        results_directory: The output directory whose results the command itself manages.
    """
    inputs = list(inputs)
    input_directories = [
        path.resolve()
        for source in inputs
        for path in _list_protected_directories(source)
        if path.is_dir()
    ]
    existing_outputs = {}
    for output in outputs:
        if output.is_dir():
            raise InputError(f"--out: {output} is a directory, and a file is to be written there.")
        target = output.resolve()
        for directory in input_directories:
            if target.is_relative_to(directory) and (is_table(target) or is_model(directory)):
                raise InputError(
                    f"--out: {output} would become part of the input {directory}. "
                    "Choose another --out."
                )
        owner = find_results_directory(target)
        if owner and not (results_directory and owner == results_directory.resolve()):
            raise InputError(
                f"--out: {output} belongs to the results in {owner}, which would be lost. "
                "Choose another --out."
            )
        if inode := _get_inode(output):
            existing_outputs[inode] = output
    if not existing_outputs:
        return
    for source in inputs:
        for file, may_be_output in _list_input_files(source):
            inode = _get_inode(file)
            if inode in existing_outputs and not (may_be_output and _is_earlier_output(file)):
                raise InputError(
                    f"--out: writing {existing_outputs[inode]} would overwrite the input {file}. "
                    "Choose another --out."
                )


def check_unused(path: Path) -> None:
    """Raise InputError unless `path` is absent or an empty directory.

    For outputs that users edit by hand, such as prompts and annotations.
    """
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        state = "is not empty" if path.is_dir() else "exists"
        raise InputError(
            f"--out: {path} {state}, and may hold your edits. Delete it, or choose another --out."
        )


def find_results_directory(file: Path) -> Path | None:
    """Return the output directory of the command that wrote the resolved `file`, if any."""
    for directory in file.parents[:3] if file.exists() else ():
        name = file.relative_to(directory).parts[0]
        is_result = name in (*RESULT_FILES, STATE_DIRECTORY) or (
            name == MODELS_DIRECTORY and is_model(file.parent)
        )
        # Release 0.1.0 wrote no state directory.
        markers = [[STATE_DIRECTORY], ["timings.csv", "summaries.jsonl"]]
        if is_result and any(
            all((directory / marker).exists() for marker in group) for group in markers
        ):
            return directory
    return None


def _get_inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _list_protected_directories(source: object) -> list[Path]:
    """Return the inputs to which no file may be added: saved models and directories of shards."""
    if isinstance(source, Study):
        return [_resolve_path(source, path) for path in _list_table_paths(source.data)]
    return [source] if isinstance(source, Path) and is_model(source) else []


def _list_input_files(source: object) -> Iterator[tuple[Path, bool]]:
    """Yield each file of `source`, and whether it is in a directory that outputs can share."""
    paths: list[Path] = []
    if isinstance(source, Path):
        paths = [source, get_hashes_path(source)] if is_model(source) else [source]
    elif isinstance(source, Cohort):
        # The cohort omits images after the prediction time, which lie beside the others.
        images = map(os.path.split, source.images["path"].drop_nulls().unique())
        for directory, suffix in {(parent, Path(name).suffix) for parent, name in images}:
            paths += [
                path
                for path in Path(directory).glob("*")
                if path.suffix == suffix and path.is_file()
            ]
    elif isinstance(source, Study):
        paths = _list_study_paths(source)
        for name in filter(None, (source.data.path, source.data.xrays, source.data.entities)):
            yield from ((file, True) for file in _walk_files(_resolve_path(source, name)))
    yield from ((file, False) for path in paths for file in _walk_files(path))


def _list_study_paths(study: Study) -> list[Path]:
    names = [
        *_list_table_paths(study.data),
        *(getattr(study.models, role) for role in get_args(Role)),
        *(study.agents.get_agent(agent).model for agent in AGENT_NAMES),
    ]
    paths = [*study.files, *(_resolve_path(study, name) for name in names if name)]
    if (url := study.data.database) and url.startswith("sqlite"):
        paths.append(Path(urlsplit(url).path.removeprefix("/").removeprefix("file:")))
    return paths


def _is_earlier_output(file: Path) -> bool:
    if file.suffix == ".html" or find_results_directory(file):
        return True
    if file.suffix not in (".csv", ".parquet") or not file.is_file():
        return False
    with file.open("rb") as stream:
        header = stream.read(len(_PREDICTIONS_HEADER))
        stream.seek(max(0, file.stat().st_size - _FOOTER_BYTES))
        return header == _PREDICTIONS_HEADER or _EXPORT_COLUMN in stream.read()


def _list_table_paths(value: object) -> Iterator[str]:
    if isinstance(value, TableSettings):
        yield from filter(None, [value.path])
    elif isinstance(value, Settings | dict | tuple):
        for item in value if isinstance(value, tuple) else dict(value).values():
            yield from _list_table_paths(item)


def _resolve_path(study: Study, path: str) -> Path:
    return study.directory / Path(path).expanduser()


def _walk_files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    visited = set()
    for directory, subdirectories, names in path.walk(follow_symlinks=True):
        if (inode := _get_inode(directory)) in visited:
            subdirectories.clear()
            continue
        visited.add(inode)
        yield from (directory / name for name in names)
