"""The format of saved models and checkpoints: JSON and safetensors, so loading executes no code."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from chartfuse.runtime.errors import InputError
from chartfuse.runtime.storage import write_atomically

FORMAT_VERSION = 2
JSON_FILE, WEIGHTS_FILE = MODEL_FILES = ("model.json", "weights.safetensors")
_ARRAY_KEY = "$array"
_WEIGHTS_CHECKSUM_KEY = "weights_crc32"
"""Optional in format version 1."""
_CONTENT_CHECKSUM_KEY = "checksum"
"""The checksum of all other values in model.json. Absent in format version 1."""


def write_model_files(directory: Path, content: dict[str, Any]) -> str:
    """Replace `directory` atomically with the serialized `content`, and return its checksum.

    `content` may nest JSON values and NumPy arrays.
    """
    arrays: dict[str, np.ndarray] = {}

    def encode_array(value: np.ndarray | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays[str(len(arrays))] = np.asarray(value, order="C")
        return {_ARRAY_KEY: len(arrays) - 1}

    values = json.loads(json.dumps(content, default=encode_array))
    weights = save(arrays)
    header = {"format_version": FORMAT_VERSION, _WEIGHTS_CHECKSUM_KEY: zlib.crc32(weights)}
    document: dict[str, Any] = header | values
    document[_CONTENT_CHECKSUM_KEY] = checksum = _compute_checksum(document)
    with write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / JSON_FILE).write_text(json.dumps(document, indent=1), encoding="utf-8")
        # Python writes the bytes, so that a full disk raises an OSError with its errno.
        (temporary_path / WEIGHTS_FILE).write_bytes(weights)
    return checksum


def read_model_files(directory: Path) -> tuple[dict[str, Any], str | None]:
    """Return the content saved in `directory`, and its checksum (None in format version 1).

    Raise `InputError` if a file is missing or corrupt, or has an unsupported format version.
    """
    try:
        text = (directory / JSON_FILE).read_bytes()
        document = json.loads(text)
        version = document["format_version"]
        if version not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"The model in {directory} has format version {version}, and this Chartfuse reads "
                f"versions 1 to {FORMAT_VERSION}. Upgrade Chartfuse; if it is up to date, the "
                "model is damaged."
            )
        checksum = document.pop(_CONTENT_CHECKSUM_KEY, None)
        if (checksum or version > 1) and checksum != _compute_checksum(document):
            raise ValueError(f"{JSON_FILE} has changed")
        weights = (directory / WEIGHTS_FILE).read_bytes()
        if document.get(_WEIGHTS_CHECKSUM_KEY) not in (None, zlib.crc32(weights)):
            raise ValueError(f"{WEIGHTS_FILE} has changed, or is another model's")
        arrays = load(weights)
        content: dict[str, Any] = json.loads(
            text,
            object_hook=lambda node: (
                arrays[str(node[_ARRAY_KEY])] if node.keys() == {_ARRAY_KEY} else node
            ),
        )
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(
            f"The model in {directory} is damaged ({error}). Copy it again."
        ) from error
    for key in ("format_version", _WEIGHTS_CHECKSUM_KEY, _CONTENT_CHECKSUM_KEY):
        content.pop(key, None)
    return content, checksum


def _compute_checksum(document: dict[str, Any]) -> str:
    """Hash `document` regardless of whitespace. Key order counts, since it is the feature order."""
    return hashlib.sha256(json.dumps(document).encode()).hexdigest()
