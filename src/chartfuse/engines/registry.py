"""Selection of the back end for a model, before any weights are loaded."""

import pkgutil
from typing import Literal

from chartfuse.engines.backend import Backend
from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.model_pool import ModelPool, suggest_alternative
from chartfuse.engines.pytorch.backend import VisionBackend
from chartfuse.engines.settings import ENGINES


def find_chat_model(
    model_pool: ModelPool, role: Literal["llm", "vision"], name: str | None = None
) -> ModelFiles:
    """Return the model `name`, by default `model_pool`'s for `role`. It may be on a server."""
    settings = model_pool.settings
    with suggest_alternative(role):
        return _import_backend(settings.engine).find_model(
            name or str(settings.get_model_name(role)), role, model_pool
        )


def create_backend(files: ModelFiles, model_pool: ModelPool) -> Backend:
    """Return the back end that `model_pool`'s settings select for the text model `files`."""
    settings = model_pool.settings
    if settings.engine != "auto":
        return _import_backend(settings.engine)(files, model_pool)
    backends = map(_import_backend, ENGINES)
    default = next(backend for backend in backends if backend.is_default_for(files, settings))
    return default(files, model_pool)


def create_vision_backend(files: ModelFiles, model_pool: ModelPool) -> Backend:
    """Return the back end that `model_pool`'s settings select for the vision model `files`."""
    backend = _import_backend(model_pool.settings.engine)
    return (backend if backend.accepts_images(files) else VisionBackend)(files, model_pool)


def _import_backend(engine: str) -> type[Backend]:
    """Return the class of `engine`; for "auto", the one that can run any local model."""
    return pkgutil.resolve_name(ENGINES.get(engine, ENGINES["transformers"]))
