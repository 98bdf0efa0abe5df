"""The output directory of `run`, `evaluate` and `summarize`, which holds one study's results."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from chartfuse.agents.generation import Generation
from chartfuse.cohort import Cohort
from chartfuse.cohort.faults import Faults
from chartfuse.methods.saving import check_model_directory, is_model
from chartfuse.runtime.cache import compute_cache_key
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.serialization import MODEL_FILES
from chartfuse.runtime.storage import (
    MODELS_DIRECTORY,
    STATE_DIRECTORY,
    lock_directory,
    write_atomically,
)
from chartfuse.runtime.timings import StageTiming
from chartfuse.study.fingerprints import fingerprint_data
from chartfuse.study.output_files import RESULT_FILES, read_timings, write_text
from chartfuse.study.overwrite_check import check_outputs

_DIFFERENCES = {
    "model": "another command or another saved model",
    "data": "other data (its files, the keys of [data] or --limit differ)",
    "labels": "other labels",
    "split": "another validation split ([validation] or run.seed differs)",
}


@contextmanager
def open_results_directory(
    path: Path,
    cohort: Cohort,
    inputs: Sequence[object],
    *,
    replace: bool,
    methods: Sequence[str] = (),
) -> Iterator[ResultsDirectory]:
    """Lock the directory `path` for a command on `cohort`, unless that would destroy something.

    `inputs` are as for `check_outputs`. `methods` are those whose models will be saved. `replace`
    permits deleting the results that the directory holds; it never permits overwriting an input.
    """
    model_directories = [path / MODELS_DIRECTORY / name for name in methods]
    deleted = _list_saved_models(path) if replace else []
    outputs = [path / name for name in RESULT_FILES]
    outputs += [
        directory / name
        for directory in (*model_directories, *deleted)
        for name in MODEL_FILES
        if directory in model_directories or not directory.is_symlink()
    ]
    check_outputs(outputs, [*inputs, cohort], results_directory=path)
    for directory in model_directories:
        check_model_directory(directory)
    with lock_directory(path):
        results_directory = ResultsDirectory(path, replace=replace, methods=methods)
        results_directory.check_study({"data": fingerprint_data(cohort)})
        yield results_directory


class ResultsDirectory:
    """A locked output directory. Nothing in it changes before `start_writing`.

    Its state directory holds manifest.json (the study's fingerprints and invalid charts),
    summaries.json (the lines of summaries.jsonl by method) and methods/NAME.json.
    """

    def __init__(self, path: Path, *, replace: bool, methods: Sequence[str]) -> None:
        """Read the state in `path`, unless told to `replace` it. `methods` are those to save."""
        self.path = path
        self.records: dict[str, dict[str, Any]] = {}
        """The record that `write_record` stored for each finished method."""
        self.faults: Faults = {}
        """The invalid charts that the stored results leave out."""
        self.earlier_stages: dict[str, StageTiming] = {}
        """The rows of timings.csv before this command."""
        self._state_directory, self._methods = path / STATE_DIRECTORY, methods
        self._summary_keys: dict[str, list[str]] = {}
        self._stored_study: dict[str, str] = {}
        self._study: dict[str, str] = {}
        self._must_clear = replace
        if not replace:
            self._read_state()

    def get_model_directory(self, method: str) -> Path:
        """Return the directory of the saved model of `method`."""
        return self.path / MODELS_DIRECTORY / method

    def delete_model(self, method: str) -> None:
        """Delete the saved model of `method`, if there is one."""
        directory = self.get_model_directory(method)
        for name in MODEL_FILES:
            (directory / name).unlink(missing_ok=True)
        with suppress(OSError):  # It is absent, is a link, or holds files of the user's.
            directory.rmdir()

    def check_study(self, fingerprints: dict[str, str]) -> None:
        """Raise InputError if the stored results have other `fingerprints`.

        Only the first value of each counts: a restart without an invalid chart is the same study.
        """
        self._study = fingerprints | self._study
        for part, difference in _DIFFERENCES.items():
            stored = self._stored_study.get(part)
            if stored is not None and self._study.get(part, stored) != stored:
                raise self._make_conflict_error(f"holds the results of {difference}")

    def start_writing(self, faults: Faults) -> None:
        """Delete the results that are to be replaced, and record the study and its `faults`."""
        if self._must_clear:
            self._delete_results()
            self._must_clear = False
        self._state_directory.mkdir(mode=0o700, exist_ok=True)
        self.faults = faults
        manifest = {"study": self._stored_study | self._study, "faults": dict(faults)}
        self._write_json("manifest.json", manifest)

    def write_record(self, method: str, record: dict[str, Any]) -> None:
        """Store the `record` of a finished `method`. Its arrays are stored as lists."""
        self._write_json(f"methods/{method}.json", record)
        self.records[method] = record

    def write_summaries(
        self, author: str, cohort: Cohort, generations: Iterable[Generation]
    ) -> None:
        """Set the lines of summaries.jsonl from the method `author`, and keep those of others.

        `generations` refer to rows of `cohort`. A line that several methods share is written once.
        """
        path, ids = self.path / "summaries.jsonl", cohort.encounters["id"].to_list()
        if path.exists() and not generations and not self._summary_keys.get(author):
            return
        other_keys = {name: keys for name, keys in self._summary_keys.items() if name != author}
        kept_keys = {key for keys in other_keys.values() for key in keys}
        author_keys: dict[str, None] = {}
        written_keys = set()
        with (
            write_atomically(path) as temporary_path,
            temporary_path.open("w", encoding="utf-8") as file,
        ):
            for line in _read_lines(path) if kept_keys else ():
                if (key := compute_cache_key(line)) in kept_keys:
                    written_keys.add(key)
                    file.write(line)
            for generation in generations:
                line = _format_line(ids[generation.row], generation)
                author_keys[key := compute_cache_key(line)] = None
                if key not in written_keys:
                    written_keys.add(key)
                    file.write(line)
        self._summary_keys = other_keys | {author: list(author_keys)}
        self._write_json("summaries.json", self._summary_keys)

    def _read_state(self) -> None:
        manifest_path = self._state_directory / "manifest.json"
        if not manifest_path.exists():
            files = [self.path / name for name in RESULT_FILES]
            # A symbolic link in place of an output asks for that output to be written through it.
            result_paths = [file for file in files if file.is_file() and not file.is_symlink()]
            if result_paths := result_paths + _list_saved_models(self.path):
                name = result_paths[0].relative_to(self.path)
                raise self._make_conflict_error(
                    f"holds {name}, which is not known to be from this study"
                )
            return
        try:
            manifest = json.loads(manifest_path.read_bytes())
            for file in sorted(self._state_directory.glob("methods/*.json")):
                self.records[file.stem] = json.loads(file.read_bytes())
            with suppress(FileNotFoundError):
                summaries_path = self._state_directory / "summaries.json"
                self._summary_keys = json.loads(summaries_path.read_bytes())
            if self.records or any(self._summary_keys.values()) or _list_saved_models(self.path):
                self._stored_study, self.faults = manifest["study"], manifest["faults"]
                self.earlier_stages = read_timings(self.path / "timings.csv")
        except ValueError, KeyError, TypeError:
            raise self._make_conflict_error(
                f"holds results whose {STATE_DIRECTORY} is damaged"
            ) from None

    def _delete_results(self) -> None:
        """The manifest goes last, so that an interruption leaves no result under a new study."""
        for name in RESULT_FILES:
            if (file := self.path / name).is_file():
                file.resolve().unlink()
        for directory in _list_saved_models(self.path):
            if directory.is_symlink() and directory.name not in self._methods:
                directory.unlink()
            else:
                self.delete_model(directory.name)
        if self._state_directory.exists():
            shutil.rmtree(self._state_directory)

    def _write_json(self, name: str, value: Any) -> None:
        text = json.dumps(value, default=lambda array: array.tolist())
        write_text(text, self._state_directory / name)

    def _make_conflict_error(self, reason: str) -> InputError:
        return InputError(
            f"--out: {self.path} {reason}. Choose another --out, or add --replace (replace=True in "
            "Python) to delete the results and models that are there."
        )


def _list_saved_models(path: Path) -> list[Path]:
    return sorted(filter(is_model, path.glob(f"{MODELS_DIRECTORY}/[!.]*")))


def _read_lines(path: Path) -> Iterator[str]:
    with suppress(FileNotFoundError), path.open(encoding="utf-8") as file:
        yield from file


def _format_line(encounter_id: str, generation: Generation) -> str:
    fields = ("agent", "messages", "text", "prompt_tokens", "new_tokens", "dropped")
    record = {"id": encounter_id} | {name: getattr(generation, name) for name in fields}
    return json.dumps(record) + "\n"
