"""The model and the data of a command that scores charts, in each form that a user may give."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from chartfuse.agents.extraction.extractor import extract_variables
from chartfuse.cohort import Cohort
from chartfuse.cohort.extraction import list_tested_names
from chartfuse.labels.settings import THRESHOLD_KEYS, LabelSettings
from chartfuse.labels.task import Task
from chartfuse.methods.factory import load
from chartfuse.methods.model import Model
from chartfuse.methods.saving import hash_model, resolve_model_directory
from chartfuse.readers.builder.scoring import (
    TIME_KEYS,
    conform_cohort,
    is_schema_key,
    override_schema,
    read_for_scoring,
)
from chartfuse.readers.frame_cohort import is_frame
from chartfuse.runtime.cache import compute_cache_key
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import Overrides, parse_overrides
from chartfuse.study.results_directory import ResultsDirectory, open_results_directory
from chartfuse.study.study_file import Study

type ModelSource = Any
"""The directory of a saved model, a fitted `Model`, or a fitted `Classifier` or `Regressor`."""
type DataSource = Any
"""A `StudySource`, one table as a path or a data frame, or a `Cohort`."""

_MODEL_KEY_PREFIXES = ("models.", "agents.")
_NO_THRESHOLD = dict.fromkeys(THRESHOLD_KEYS)


@dataclass(frozen=True)
class ScoringInputs:
    """A fitted `model`, and the `cohort` of `study` as that model reads it."""

    model: Model
    study: Study
    """For one table or a `Cohort`, a study that has only its data and the overrides."""
    charts: Cohort
    """The cohort before any variable is extracted from its notes, which is slow."""
    model_directory: Path | None
    """None for a model that was given as an object."""
    with_labels: bool = False
    """Whether to extract every column of the study's `data.extract`, since one may be a label."""

    @cached_property
    def cohort(self) -> Cohort:
        """`charts`, with the extracted variables."""
        cohort, data = self.model.input_schema.complete_extraction(self.charts), self.study.data
        names = None if self.with_labels else list_tested_names(data.where, data.extract)
        return extract_variables(cohort, self.model.run_context, names)

    @property
    def sources(self) -> list[object]:
        """The inputs of `check_outputs`."""
        return [self.model_directory, self.study, self.charts]

    @property
    def task(self) -> Task:
        """The model's task, with the study's way of coding each label that it describes."""
        codings = {
            name: settings
            for name, settings in self.study.task.label.items()
            if settings.model_fields_set - _NO_THRESHOLD.keys()
        }
        task = self.model.task.model_copy(update={"label": self.model.task.label | codings})
        return replace_threshold_rules(task, self.model.task)

    def sample(self, limit: int | None) -> Self:
        """Return these inputs with a seeded sample of `limit` encounters, or with all of them."""
        charts = self.charts if limit is None else self.charts.sample(limit, self.study.run.seed)
        return replace(self, charts=charts, with_labels=True)

    @contextmanager
    def open_results_directory(
        self, path: Path, *, replace: bool, methods: Sequence[str] = ()
    ) -> Iterator[ResultsDirectory]:
        """Lock `path` for results of the model on the cohort, with the saved models `methods`.

        Other results there raise `InputError`, unless `replace` is true.
        """
        with open_results_directory(
            path, self.charts, [self.model_directory, self.study], replace=replace, methods=methods
        ) as directory:
            directory.check_study({"model": " ".join([self._hash_model(), *methods])})
            yield directory

    def _hash_model(self) -> str:
        if self.model_directory:
            return hash_model(self.model_directory)
        calibrations = [calibrator.to_json() for calibrator in self.model.fitted.calibrators]
        return compute_cache_key(self.model.name, calibrations)


def replace_threshold_rules(task: Task, source: Task) -> Task:
    """Return `task` with the threshold rule that `source` sets for any of its labels."""
    label = dict(task.label)
    for name in task.labels:
        if rule := source.get_threshold_rule(name):
            keys = _NO_THRESHOLD | {rule.name: rule.target}
            label[name] = label.get(name, LabelSettings()).model_copy(update=keys)
    return task.model_copy(update={"label": label})


def get_fitted_model(source: ModelSource) -> Model:
    """Return the `Model` that `source`, which is not a path, is or holds."""
    model = getattr(source, "model_", source)
    if not isinstance(model, Model):
        raise InputError(
            f"The model is a {type(model).__name__}. Pass the directory of a saved model, or a "
            "Model, Classifier or Regressor after its fit."
        )
    return model


def is_study(data: DataSource) -> bool:
    """Return whether `data` is a study, and not one table or a `Cohort`."""
    if isinstance(data, str | os.PathLike):
        return Path(data, "study.toml").is_file() or Path(data).suffix.lower() == ".toml"
    return isinstance(data, Mapping)


def read_scoring_inputs(
    model: ModelSource,
    data: DataSource,
    overrides: Overrides | None = None,
    default_cache: Path | None = None,
    *,
    allow_empty: bool = False,
) -> ScoringInputs:
    """Return `model`, and `data` as its input schema reads it.

    The model has its own pretrained models, prompts and prediction time, so `overrides` of those
    apply to it. A saved model uses `default_cache` unless the study names a cache. With
    `allow_empty`, a variable without any value is not an error.
    """
    keys = parse_overrides(overrides)
    model_keys = {
        key: value
        for key, value in keys.items()
        if key.startswith(_MODEL_KEY_PREFIXES) or is_schema_key(key)
    }
    study = _read_study(data, keys)
    directory = None
    if isinstance(model, str | os.PathLike):
        directory = resolve_model_directory(Path(model))
        cache = study.get_cache_directory(default_cache)
        model = load(directory, cache, model_keys, site=study.models)
        model.run_context.executor.ray_address = study.run.ray
    else:
        model = _override_fitted_model(get_fitted_model(model), model_keys)
    if allow_empty:
        columns = {"data.allow_empty": model.input_schema.variable_columns}
        model = model.with_input_schema(override_schema(model.input_schema, columns))
        study = study.model_copy(update={"data": study.data.model_copy(update={"allow_empty": ()})})
    schema = model.input_schema.defer_extraction()
    study = study.model_copy(update={"input_schema": schema})
    if is_study(data):
        cohort = study.read_cohort()
    elif isinstance(data, Cohort):
        cohort = conform_cohort(data, schema)
    else:
        cohort = read_for_scoring(data if is_frame(data) else Path(data), schema)
    return ScoringInputs(model, study, cohort, directory)


def _read_study(data: DataSource, keys: Mapping[str, Any]) -> Study:
    """Return the study that `data` is or stands for, with those of `keys` that apply to a study."""
    study_keys = {key: x for key, x in keys.items() if not key.startswith(_MODEL_KEY_PREFIXES)}
    if not is_study(data):
        for key in study_keys:
            if key.startswith("data.") and not is_schema_key(key):
                raise InputError(f"--set {key}: this key needs a study file, and not one table.")
        study_keys = {key: x for key, x in study_keys.items() if not is_schema_key(key)}
        if isinstance(data, Cohort):
            if not data.origin:
                raise InputError("The Cohort has no source. Make it with chartfuse.Cohort.")
            study = Study.read({"data": {"encounters": "."}}, study_keys)
            source = {"data": data.origin.data, "directory": data.origin.directory}
            return study.model_copy(update=source)
        if not (is_frame(data) or isinstance(data, str | os.PathLike)):
            raise InputError(
                f"The data is a {type(data).__name__}. Pass a study, the path of a table, a "
                "pandas or Polars DataFrame, or a chartfuse.Cohort."
            )
        return Study.read({"data": {"encounters": data}}, study_keys)
    time_keys = [key for key in keys if key.split(".")[:2] in (["data", x] for x in TIME_KEYS)]
    study = Study.read(data, {key: x for key, x in study_keys.items() if key not in time_keys})
    # The study's rule must not contradict the model's.
    return Study.read(data, study_keys) if time_keys and study.data.time else study


def _override_fitted_model(model: Model, keys: Mapping[str, Any]) -> Model:
    for key in keys:
        if not is_schema_key(key):
            raise InputError(
                f"overrides: {key} cannot change a model in memory. Pass its saved directory."
            )
    return model.with_input_schema(override_schema(model.input_schema, keys)) if keys else model
