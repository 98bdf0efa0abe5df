"""The settings, cache, models and workers that the methods of one run share."""

import io
import pickle
import platform
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from chartfuse.engines.agent_settings import AgentSettings
from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.model_pool import ModelPool
from chartfuse.engines.settings import ModelSettings
from chartfuse.runtime.cache import Cache, compute_cache_key
from chartfuse.runtime.executors.executor import Executor
from chartfuse.runtime.executors.tasks import BatchFunction
from chartfuse.runtime.timings import Timings

_DEFAULT_BATCH_SIZE = 2048


class RunContext:
    """Holds the `cache`, `model_pool`, `executor` and `timings` of a run.

    `models` and `agents` are the study's tables of those names. `cache` is the cache directory;
    without one, a private temporary directory lasts as long as this object. `one_model` keeps one
    model in memory at a time, which suits work that passes through each stage once. `ray` is the
    address of a Ray cluster to distribute the work over.
    """

    def __init__(
        self,
        models: ModelSettings | None = None,
        agents: AgentSettings | None = None,
        cache: Path | None = None,
        *,
        one_model: bool = False,
        ray: str | None = None,
    ) -> None:
        self.models = models or ModelSettings()
        self.agents = agents or AgentSettings()
        self.timings = Timings()
        self.cache = Cache(cache, self.timings)
        create_worker_context = partial(RunContext, self.models, self.agents, one_model=one_model)
        self.executor = Executor(create_worker_context, self.timings, ray)
        self.model_pool = ModelPool(
            self.models, self.timings, one_model, self.executor.unload_models
        )
        self._memoized: dict[int, dict[Hashable, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model keeps its settings, and no loaded weights, cache or features."""
        return RunContext, (self.models, self.agents)

    def map_cached(
        self,
        stage: str,
        key_parts: Iterable[Sequence[Any]],
        function: BatchFunction,
        items: Sequence[Any],
        *,
        batch_size: int = _DEFAULT_BATCH_SIZE,
        local: bool = False,
    ) -> list[Any]:
        """Return the result of `function` for each of `items`, computing only the cache misses.

        `key_parts` has one tuple for each item, with every JSON value that determines its result.
        A result is an array or a JSON value. `stage` names the work in progress bars and timings.
        `batch_size` and `local` are passed to `map_batches`.
        """

        def compute(indices: list[int]) -> Iterable[dict[int, Any]]:
            misses = [items[index] for index in indices]
            return self.map_batches(function, misses, batch_size, local=local)

        keys = [compute_cache_key(*parts) for parts in key_parts]
        return self.cache.get_or_compute(stage, keys, compute)

    def map_batches(
        self,
        function: BatchFunction,
        items: Sequence[Any],
        batch_size: int = _DEFAULT_BATCH_SIZE,
        *,
        local: bool = False,
    ) -> Iterable[dict[int, Any]]:
        """Yield `{index: result}` batches of `function` for `items`, in order of completion.

        Each worker receives up to `batch_size` items at a time. If there are no workers, or if
        `local` is true, `function` runs in this process.
        """
        if local or not self.executor.should_distribute(len(items), batch_size):
            return function(items)
        if self.model_pool.holds_one_model:
            self.unload_models()
        return self.executor.map_batches(self._dump_function(function), items, batch_size)

    def memoize[T](self, source: object, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, stored under `key` for the lifetime of `source`, such as a cohort."""
        if id(source) not in self._memoized:
            self._memoized[id(source)] = {}
            weakref.finalize(source, self._memoized.pop, id(source), None)
        results = self._memoized[id(source)]
        if key not in results:
            results[key] = compute()
        return results[key]

    @contextmanager
    def use_cache_directory(
        self, directory: Path, timings: Timings | None = None
    ) -> Iterator[None]:
        """Use a cache in `directory` in the `with` block. It counts its work in any `timings`."""
        previous_cache, self.cache = self.cache, Cache(directory, timings or self.timings)
        try:
            yield
        finally:
            self.cache = previous_cache

    def unload_models(self) -> None:
        """Free the models that this process has loaded."""
        self.model_pool.unload()

    def close(self) -> None:
        """Free the models and stop the workers. Later work loads and starts them again."""
        self.unload_models()
        self.executor.close()

    def describe_platform(self) -> str:
        """Return the version, precision and device, which the driver's cache keys assume."""
        from importlib.metadata import version

        from chartfuse.engines.pytorch.devices import resolve_precision, select_device

        return (
            f"Chartfuse {version('chartfuse')} in {resolve_precision(self.models.precision)} "
            f"on {select_device().type} ({platform.machine()})"
        )

    def _dump_function(self, function: BatchFunction) -> bytes:
        """Pickle `function`, with references in place of this context, its pool and model files."""
        pins = self.model_pool.get_pins()
        model_names = {pin.files: name for name, pin in pins.items()}
        references = {id(self): ("context",), id(self.model_pool): ("model_pool",)}

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: Any) -> tuple[str, ...] | None:
                if type(value) is ModelFiles and value in model_names:
                    return "model_files", model_names[value]
                return references.get(id(value))

        stream = io.BytesIO()
        pickle.dump(pins, stream)
        Pickler(stream).dump(function)
        return stream.getvalue()

    def load_function(self, payload: bytes) -> BatchFunction:
        """Unpickle the driver's function from `payload`, bound to this worker's context."""
        stream = io.BytesIO(payload)
        self.model_pool.pin_models(pickle.load(stream))
        objects, locate = {"context": self, "model_pool": self.model_pool}, self.model_pool.locate

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: tuple[str, ...]) -> Any:
                kind = reference[0]
                return locate(reference[1]) if kind == "model_files" else objects[kind]

        return partial(self._run_with_temporary_cache, Unpickler(stream).load())

    def _run_with_temporary_cache(
        self, function: BatchFunction, items: Sequence[Any]
    ) -> Iterator[dict[int, Any]]:
        """Run `function` on `items`, leaving no checkpoint or cached result on the worker."""
        with (
            tempfile.TemporaryDirectory(prefix="chartfuse-") as directory,
            self.use_cache_directory(Path(directory)),
        ):
            yield from function(items)
