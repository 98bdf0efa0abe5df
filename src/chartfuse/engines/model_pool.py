"""The pretrained models of a run: their files, and those that are loaded in memory."""

import gc
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from chartfuse.engines.hub import ModelFiles, ModelUnavailableError, locate_model
from chartfuse.engines.settings import ModelSettings, Role
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.timings import Timings

_OPTIONS_WITHOUT_ROLE = {
    "llm": "--methods auto",
    "predictor": "--methods auto",
    "vision": "--set data.images=false --set 'data.image=[]'",
    "encoder": "--methods auto --set methods.auto.effort=low",
    "tagger": "--methods auto --set methods.auto.effort=default",
}


class ModelPin(NamedTuple):
    """The exact model that the driver uses under a name."""

    address: str
    """`name@revision` for a hub model, or the absolute path of a local one."""
    files: ModelFiles


class ModelPool:
    """Locates and loads the models that `settings` names, and records the time in `timings`.

    With `holds_one_model`, loading a model first unloads the others; otherwise that happens only
    when the GPU runs out of memory. `unload_workers` is called in both cases, since a worker may
    use the same GPU.
    """

    def __init__(
        self,
        settings: ModelSettings,
        timings: Timings,
        holds_one_model: bool,
        unload_workers: Callable[[], None],
    ) -> None:
        self.settings, self.holds_one_model = settings, holds_one_model
        self._timings, self._unload_workers = timings, unload_workers
        self._files: dict[str, ModelFiles] = {}
        self._pins: dict[str, ModelPin] = {}
        self._models: dict[Hashable, Any] = {}
        self._resources: dict[Hashable, Any] = {}

    def get_files(self, role: Role, language: str = "en") -> ModelFiles:
        """Return the files of the model for `role` and `language`, downloading them if needed."""
        name = self.settings.get_model_name(role, language)
        if name is None:
            raise InputError(f"No {role} model is set. Name one as models.{role}.")
        with suggest_alternative(role):
            return self.locate(name)

    def locate(self, name: str) -> ModelFiles:
        """Return the files of the hub model or directory `name`, as pinned if it has a pin."""
        address, expected = self._pins.get(name, (name, None))
        if address not in self._files:
            with self._timings.measure_stage("load"):
                self._files[address] = locate_model(
                    address, trusted=self.settings.trust_remote_code
                )
        files = self._files[address]
        if expected and files.revision != expected.revision:
            raise InputError(f"A worker has other files in {address}. Copy the model there.")
        return replace(files, name=expected.name) if expected else files

    def get_pins(self) -> dict[str, ModelPin]:
        """Return a pin for each name that this pool has located."""
        return {name: ModelPin(_get_address(files), files) for name, files in self._files.items()}

    def pin_models(self, pins: dict[str, ModelPin]) -> None:
        """Make `locate` resolve the names in `pins` to the same revisions as the driver's pool."""
        self._pins = pins

    def get_or_load[T](self, key: Hashable, load: Callable[[], T]) -> T:
        """Return the model under `key`, calling `load` unless it is in memory."""
        if key not in self._models:
            with self._timings.measure_stage("load") as timing:
                if self.holds_one_model:
                    self._free_memory()
                try:
                    self._models[key] = load()
                except RuntimeError as error:
                    if self.holds_one_model or type(error).__name__ != "OutOfMemoryError":
                        raise
                if key not in self._models:
                    # The retry is outside `except`, where the traceback holds the partial model.
                    self._free_memory()
                    self._models[key] = load()
                timing.items += 1
        return self._models[key]

    def get_or_create[T](self, key: Hashable, create: Callable[[], T]) -> T:
        """Return the small resource under `key`, such as a tokenizer, calling `create` once."""
        if key not in self._resources:
            with self._timings.measure_stage("load"):
                self._resources[key] = create()
        return self._resources[key]

    def unload(self, key: Hashable | None = None) -> None:
        """Free the model under `key`, or all models. Resources from `get_or_create` are kept."""
        if keys := [loaded_key for loaded_key in self._models if key in (None, loaded_key)]:
            for loaded_key in keys:
                del self._models[loaded_key]
            gc.collect()
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()

    def _free_memory(self) -> None:
        self.unload()
        self._unload_workers()


@contextmanager
def suggest_alternative(role: Role) -> Iterator[None]:
    """Add the options that need no model for `role` to a `ModelUnavailableError`."""
    try:
        yield
    except ModelUnavailableError as error:
        raise ModelUnavailableError(
            f"{error} To run without models.{role}, use {_OPTIONS_WITHOUT_ROLE[role]}."
        ) from error.__cause__


def _get_address(files: ModelFiles) -> str:
    is_from_hub = files.directory.name == files.revision
    return f"{files.name}@{files.revision}" if is_from_hub else str(files.directory.resolve())
