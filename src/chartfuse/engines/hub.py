"""Resolution of a model's name to its files on disk."""

import contextlib
import errno
import functools
import hashlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chartfuse.engines.hub_kernels import disable_hub_kernels
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.progress import log
from chartfuse.runtime.storage import write_atomically

# Loading a model executes none of its files: weights are safetensors, and code needs `trusted`.
_DATA_PATTERNS = ["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]
_CODE_PATTERNS = ["*.py"]
_IGNORED_PATTERNS = ["onnx/*", "openvino/*", "original/*", "runs/*"]
MIRROR_VARIABLE = "CHARTFUSE_MODELS"
"""Names a directory that `copy_to_mirror` filled. If set, it is the only source of hub models."""
_DEFAULT_REVISION = "main"


class ModelUnavailableError(InputError):
    """A pretrained model is not on this machine and cannot be downloaded."""


@dataclass(frozen=True)
class ModelFiles:
    """The files of the pretrained model `name`, in a local directory."""

    name: str
    directory: Path
    revision: str
    """The hub's commit, or the content hash of a local model. It is part of every cache key."""
    trusted: bool = False
    """Whether the study allows the model's own Python code to run."""
    fingerprint: str = ""
    """For a served model, whose `revision` is only a name, its answers to fixed probes."""

    def create_pin(self) -> dict[str, str]:
        """Return the `name`, the `revision` and any `fingerprint`, for a saved model to record."""
        pin = {"name": self.name, "revision": self.revision}
        return pin | ({"fingerprint": self.fingerprint} if self.fingerprint else {})

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the content of the model's JSON file `name`, or `{}` if there is none."""
        path = self.directory / name
        return json.loads(path.read_bytes()) if path.is_file() else {}

    @property
    def text_config(self) -> dict[str, Any]:
        """The configuration of the language model, which a multimodal model nests in its own."""
        config = self.read_json("config.json")
        return config.get("text_config", config)

    def load(self, auto_class: Any, **options: Any) -> Any:
        """Return `auto_class.from_pretrained` of these files with `options`, quietly."""
        disable_hub_kernels()
        from transformers.utils import logging

        logging.disable_progress_bar()
        logging.set_verbosity_error()
        try:
            return auto_class.from_pretrained(
                self.directory, local_files_only=True, trust_remote_code=self.trusted, **options
            )
        except (OSError, ValueError) as error:
            if auto_class.__name__ == "AutoTokenizer" and self.read_json("tokenizer.json"):
                # An architecture's class assumes one algorithm, such as Unigram for CamemBERT.
                from transformers import TokenizersBackend

                return self.load(TokenizersBackend, **options)
            cause = str(error).strip().splitlines()[0]
            if "trust_remote_code" in str(error):
                cause = (
                    "it needs its own code to be run. If you have read and trust that code, add "
                    "--set models.trust_remote_code=true."
                )
            raise InputError(f"The model {self.name!r} cannot be loaded: {cause}") from error


def locate_model(name: str, *, trusted: bool = False) -> ModelFiles:
    """Return the files of `name`: a local directory, or a hub model with an optional `@revision`.

    A hub model is downloaded once, and no connection is made afterwards. `trusted` includes the
    model's Python code.
    """
    directory = Path(name).expanduser()
    if not directory.is_dir():
        mirror = os.environ.get(MIRROR_VARIABLE)
        directory = (
            _locate_in_mirror(Path(mirror).expanduser(), name)
            if mirror
            else _download_snapshot(name, trusted)
        )
        return ModelFiles(name.partition("@")[0], directory, directory.name, trusted)
    if not _is_complete(directory):
        raise InputError(
            f"The directory {name} is not a model: it needs config.json and .safetensors weights."
        )
    files = sorted(
        path
        for pattern in _DATA_PATTERNS + _CODE_PATTERNS * trusted
        for path in directory.glob(pattern)
    )
    hashes = "".join(map(hash_file, files))
    return ModelFiles(name, directory, hashlib.sha256(hashes.encode()).hexdigest()[:40], trusted)


def copy_to_mirror(mirror: Path, name: str, *, trusted: bool = False) -> Path:
    """Copy the hub model `name` to OWNER/NAME/COMMIT in `mirror`, and return that directory.

    `trusted` includes the model's Python code.
    """
    source = _download_snapshot(name, trusted)
    repository, _, revision = name.partition("@")
    with write_atomically(mirror / repository / source.name, private=False) as temporary_path:
        ignore = shutil.ignore_patterns("*.bin", "*.onnx", *([] if trusted else _CODE_PATTERNS))
        shutil.copytree(source, temporary_path, ignore=ignore, copy_function=shutil.copyfile)
    if revision != source.name:
        with write_atomically(
            mirror / repository / (revision or _DEFAULT_REVISION), private=False
        ) as pointer:
            pointer.write_text(source.name, encoding="ascii")
    return mirror / repository / source.name


def _locate_in_mirror(mirror: Path, name: str) -> Path:
    repository, _, revision = name.partition("@")
    path = mirror / repository / (revision or _DEFAULT_REVISION)
    if path.is_file():
        path = mirror / repository / path.read_text("ascii").strip()
    if not _is_complete(path):
        raise ModelUnavailableError(
            f"The model {name!r} is not in {mirror}, which {MIRROR_VARIABLE} names. Add it with "
            "`chartfuse download`, from the study or the saved model, on a connected machine."
        )
    return path


def hash_file(path: str | Path) -> str:
    """Return the SHA-256 of the file `path`, which is read again only if it has changed."""
    status = Path(path).stat()
    return _hash_content(Path(path), status.st_ctime_ns, status.st_size)


@functools.lru_cache(maxsize=2**15)
def _hash_content(path: Path, change_time: int, size: int) -> str:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _is_complete(directory: Path) -> bool:
    return (directory / "config.json").is_file() and any(directory.glob("*.safetensors"))


def _is_code_missing(directory: Path) -> bool:
    return b"auto_map" in (directory / "config.json").read_bytes() and not any(
        directory.glob("*.py")
    )


@functools.cache
def _download_snapshot(name: str, trusted: bool) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import constants, errors, snapshot_download, utils
    from rich.filesize import decimal

    # The library reads the variable at import, which may have been before the line above.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    utils.logging.set_verbosity_error()
    repository, _, revision = name.partition("@")
    download = functools.partial(
        snapshot_download,
        repository,
        revision=revision or None,
        allow_patterns=_DATA_PATTERNS + _CODE_PATTERNS * trusted,
        ignore_patterns=_IGNORED_PATTERNS,
    )
    hint = "Set a hub name or a local directory under [models], or choose another preset."
    try:
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            directory = Path(download(local_files_only=True))
            # An earlier download with trusted=False did not include the code.
            if _is_complete(directory) and not (trusted and _is_code_missing(directory)):
                return directory
        with utils.disable_progress_bars():
            files: Any = download(dry_run=True)
        byte_count = sum(file.file_size for file in files if file.will_download)
        log.info("Downloading %s (%s, once).", name, decimal(byte_count))
        directory = Path(download())
    except errors.HFValidationError as error:
        raise InputError(
            f"The model {name!r} is neither a directory nor a hub name. {hint}"
        ) from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = f"the disk of {constants.HF_HUB_CACHE} is full (HF_HOME can name another)"
        elif any(
            isinstance(cause_error, errors.GatedRepoError)
            for cause_error in (error, error.__cause__)
        ):
            cause = (
                f"it is gated. Accept its terms at https://huggingface.co/{repository} and sign "
                "in with `hf auth login`"
            )
        else:
            cause = (
                "the name is unknown, the model is gated or private (`hf auth login`), or the "
                "hub is unreachable"
            )
        raise ModelUnavailableError(
            f"The model {name!r} is not on this machine and could not be downloaded: {cause}. "
            f"{hint}"
        ) from error
    if not _is_complete(directory):
        raise ModelUnavailableError(
            f"The model {name!r} has no config.json or .safetensors weights. {hint}"
        )
    return directory
