"""The directory of a saved model, and the file of training hashes that is kept outside it."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from chartfuse.cohort.training_reference import HASH_ARRAYS, has_hashes, remove_hashes
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.serialization import (
    JSON_FILE,
    MODEL_FILES,
    read_model_files,
    write_model_files,
)
from chartfuse.runtime.storage import MODELS_DIRECTORY, STATE_DIRECTORY, write_atomically

_HASHES_SUFFIX = ".training-hashes"


def write_model(directory: Path, content: dict[str, Any]) -> None:
    """Save `content`, which nests JSON values and NumPy arrays, in `directory`.

    The hashes of the training patients are written outside `directory`: see `get_hashes_path`.
    """
    check_model_directory(directory)
    training = content.get("extras", {}).get("training")
    if training:
        content = content | {"extras": content["extras"] | {"training": remove_hashes(training)}}
    checksum = write_model_files(directory, content)
    if training and has_hashes(training):
        _write_hashes(get_hashes_path(directory), training, checksum)
    else:
        get_hashes_path(directory).unlink(missing_ok=True)


def read_model(directory: Path) -> dict[str, Any]:
    """Return the content saved in `directory`, with its training hashes if they exist."""
    if not is_model(directory := resolve_model_directory(directory)):
        raise InputError(
            f"{directory} is not a saved model: it has no {JSON_FILE}. "
            "A run saves each model under models/METHOD in its output directory."
        )
    content, checksum = read_model_files(directory)
    if checksum and (hashes := _read_hashes(get_hashes_path(directory), checksum)):
        content["extras"]["training"] |= hashes
    return content


def resolve_model_directory(directory: Path) -> Path:
    """Return `directory`, or the model in it if it is an output directory with exactly one."""
    models = [*filter(is_model, directory.glob(f"{MODELS_DIRECTORY}/[!.]*"))]
    return models[0] if len(models) == 1 and not is_model(directory) else directory


def check_model_directory(directory: Path) -> None:
    """Raise InputError unless `directory` is absent, empty, or contains only a saved model."""
    if directory.exists() and not (
        directory.is_dir() and all(path.name in MODEL_FILES for path in directory.iterdir())
    ):
        raise InputError(
            f"{directory} holds other files than a saved model. Choose a new directory."
        )


def get_hashes_path(directory: Path) -> Path:
    """Return the path of the training hashes of the model in `directory`.

    For a run's model it is outside models/ too, so that copying all the models copies no hash.
    """
    target = directory.resolve()
    for path in (directory.absolute(), target):
        state_directory = path.parent.parent / STATE_DIRECTORY
        if path.parent.name == MODELS_DIRECTORY and state_directory.is_dir():
            return state_directory / f"{path.name}{_HASHES_SUFFIX}"
    return target.with_name(f"{target.name}{_HASHES_SUFFIX}")


def is_model(directory: Path) -> bool:
    """Return whether `directory` contains a model.json."""
    return (directory / JSON_FILE).is_file()


def hash_model(directory: Path) -> str:
    """Return a short hash of the files of the model in `directory`."""
    directory = resolve_model_directory(directory)
    content = b"".join((directory / name).read_bytes() for name in MODEL_FILES)
    return hashlib.sha256(content).hexdigest()[:12]


def _write_hashes(path: Path, training: dict[str, Any], model_checksum: str) -> None:
    hashes = {"salt": training["salt"]} | {name: training[name].tolist() for name in HASH_ARRAYS}
    with write_atomically(path) as temporary_path:
        text = json.dumps({"model": model_checksum, "hashes": hashes})
        temporary_path.write_text(text, encoding="utf-8")


def _read_hashes(path: Path, model_checksum: str) -> dict[str, Any]:
    """Return {} if `path` is absent, unreadable or another model's. Scoring does not need it."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["model"] != model_checksum:
            return {}
        arrays = {name: np.array(stored["hashes"][name], dtype=np.int64) for name in HASH_ARRAYS}
        return arrays | {"salt": stored["hashes"]["salt"]}
    except OSError, ValueError, KeyError, TypeError:
        return {}
