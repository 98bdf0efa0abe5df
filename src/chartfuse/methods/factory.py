"""The public constructors of `Model`: from a method's name, and from a saved directory."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chartfuse.cohort.schema.input_schema import InputSchema
from chartfuse.engines.agent_settings import AgentSettings
from chartfuse.engines.settings import ModelSettings
from chartfuse.methods import provenance
from chartfuse.methods.migrations import migrate_model
from chartfuse.methods.model import Model
from chartfuse.methods.saving import read_model
from chartfuse.readers.builder.scoring import is_schema_key, override_schema
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import Overrides, parse_overrides

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator


def method(
    name: str | BaseEstimator,
    *,
    seed: int = 0,
    cache: str | os.PathLike[str] | None = None,
    agents: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Model:
    """Create an unfitted model of the method `name`, with the random seed `seed`.

    `settings` are the keys of `[models]` and `[methods.NAME]`, and `agents` is the `[agents]`
    table. Without a `cache` directory, summaries and embeddings are deleted with the model.

    `name` can also be a scikit-learn classifier or regressor. Such a model cannot be saved.
    """
    if not isinstance(name, str):
        name, settings = type(name).__name__, describe_estimator(name) | settings
    models = {key: settings.pop(key) for key in ModelSettings.model_fields if key in settings}
    tables = {"models": models, "agents": agents or {}}
    return Model(name, settings, _create_run_context(tables, cache), seed)


def describe_estimator(estimator: BaseEstimator) -> dict[str, Any]:
    """Return the `[methods.NAME]` table of a method that fits the scikit-learn `estimator`."""
    from chartfuse.methods.learners.estimator import select_estimator_method

    return {"method": select_estimator_method(estimator), "estimator": estimator}


def load(
    folder: str | os.PathLike[str],
    cache: str | os.PathLike[str] | None = None,
    overrides: Overrides | None = None,
    *,
    site: ModelSettings | None = None,
) -> Model:
    """Load the model that was saved in `folder`, with an optional `cache` directory.

    `overrides` can relocate a pretrained model, as in `{"models.llm": "/path"}`, or change the
    prediction time or lookback, as in `{"data.time.offset": "48h"}`. `site` is a study's
    `[models]` table, which supplies the server's address and `trust_remote_code`.
    """
    content, overrides = read_model(Path(folder)), parse_overrides(overrides)
    data_overrides = {key: value for key, value in overrides.items() if is_schema_key(key)}
    other_overrides = {key: value for key, value in overrides.items() if key not in data_overrides}
    try:
        content = migrate_model(content)
        tables = provenance.resolve_settings(content["workspace"], site, other_overrides)
        input_schema = override_schema(InputSchema.from_json(content), data_overrides)
        return Model.restore(content, _create_run_context(tables, cache), input_schema)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The model in {folder} is damaged ({error!r}). Copy it again.") from error


def _create_run_context(
    tables: Mapping[str, Any], cache: str | os.PathLike[str] | None
) -> RunContext:
    return RunContext(
        ModelSettings.parse(tables["models"], "models"),
        AgentSettings.parse(tables["agents"], "agents"),
        None if cache is None else Path(cache),
    )
