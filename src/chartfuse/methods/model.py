"""The public model class, which holds a method's settings and its latest successful fit."""

import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from chartfuse.agents.extraction.extractor import extract_variables
from chartfuse.agents.tasks import apply_ready_task
from chartfuse.cohort import Cohort
from chartfuse.cohort.input_reference import InputReference
from chartfuse.cohort.isolation import run_on_valid_charts
from chartfuse.cohort.schema.input_schema import InputSchema
from chartfuse.cohort.training_reference import describe_training, remove_hashes
from chartfuse.labels.targets import Label
from chartfuse.labels.task import Task
from chartfuse.methods import provenance, registry
from chartfuse.methods.display_reference import build_display_reference
from chartfuse.methods.extraction import bind_extractor, get_extractor_pins
from chartfuse.methods.learner import Learner
from chartfuse.methods.pipeline import FittedPipeline, Pipeline
from chartfuse.methods.saving import write_model
from chartfuse.outcomes.registry import get_outcome
from chartfuse.outcomes.targets import build_targets
from chartfuse.readers.builder.scoring import conform_cohort
from chartfuse.readers.frame_cohort import read_scoring_frame, read_training_frame
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.progress import log


class Model:
    """A method that can be fitted, used for prediction, and saved.

    `settings` are the keys of the table `[methods.NAME]`, where NAME is `name`. If they include
    `method`, the model is a variant of that method. `run_context` provides the pretrained models
    and the cache, and `seed` determines the inner folds and the initial weights.
    """

    def __init__(
        self, name: str, settings: Mapping[str, Any], run_context: RunContext, seed: int = 0
    ) -> None:
        self.name, self.run_context, self.seed = name, run_context, seed
        self.spec = registry.get_method(settings.get("method", name))
        explicit = {key: value for key, value in settings.items() if key != "method"}
        self.settings = self.spec.parse_settings(explicit, name)
        self._ignored_keys = sorted(self.settings.list_ignored_keys().intersection(explicit))
        self._fitted: FittedPipeline | None = None

    def __repr__(self) -> str:
        status = f"fitted to {', '.join(self.classes)}" if self._fitted else "not fitted"
        return f"<Model {self.name}, {status}>"

    @property
    def fitted(self) -> FittedPipeline:
        """The result of the latest successful fit. It is replaced whole and never modified."""
        if self._fitted is None:
            raise InputError(f"The model {self.name} is not fitted. Call fit(cohort, task) first.")
        return self._fitted

    @fitted.setter
    def fitted(self, fitted: FittedPipeline) -> None:
        self._fitted = fitted

    @property
    def labels(self) -> tuple[Label, ...]:
        """The labels that the model predicts."""
        return self.fitted.labels

    @property
    def classes(self) -> dict[str, tuple[str, ...]]:
        """For each label, the names of the columns of `predict_proba`.

        They are its classes, each cause by each horizon, or "estimate", "low" and "high".
        """
        return {label.name: get_outcome(label).output_names for label in self.labels}

    @property
    def task(self) -> Task:
        """The task that the model was fitted to."""
        return self.fitted.pipeline.learner.task

    @property
    def modalities(self) -> tuple[str, ...]:
        """The modalities that the model reads."""
        notes = ["notes"] if self.input_schema.questions else []
        return tuple(dict.fromkeys([*self.fitted.pipeline.modalities, *notes]))

    @property
    def input_schema(self) -> InputSchema:
        """The rules by which the model reads new charts."""
        return self.fitted.pipeline.input_schema

    @property
    def layout(self) -> dict[str, Any]:
        """The `[data]` keys that say how to read new encounters."""
        return self.input_schema.layout

    @property
    def variable_kinds(self) -> dict[str, str]:
        """The kind of each variable that the model reads."""
        return self.input_schema.variable_kinds

    @property
    def inner_auroc(self) -> float | None:
        """The mean AUROC of the labels on the inner held-out rows, if it is defined.

        A number contributes (1 + r) / 2, where r is the correlation with its estimates.
        """
        return self.fitted.inner_auroc

    @property
    def details(self) -> Mapping[str, Any]:
        """The learner's description of the fit, such as its engine and prompts."""
        return self.fitted.details

    @property
    def extras(self) -> Mapping[str, Any]:
        """Other saved values. `training`, `inputs` and `outputs` describe the training cohort."""
        return self.fitted.extras

    def fit(
        self, cohort: Any, task: Task | Mapping[str, Any] | str | Sequence[str], **keys: Any
    ) -> Self:
        """Fit to the encounters of `cohort` that have a label of `task`, and return the model.

        `cohort` is a `Cohort`, or a data frame that is read by the [data] `keys`. Without the key
        `features`, each column of a frame that has no other role is a variable. `task` is a
        `Task`, its keys, or the names of the labels.

        A few invalid charts are skipped and logged. If the fit fails, an earlier fit is kept.
        """
        if not isinstance(task, Task):
            task = Task.parse(task if isinstance(task, Mapping) else {"labels": task}, "task")
        if not isinstance(cohort, Cohort):
            cohort = read_training_frame(cohort, keys, _list_label_columns(task))
        elif keys:
            raise InputError(
                f"fit got {', '.join(keys)}, and a Cohort is already read. Give the keys to Cohort."
            )
        cohort = extract_variables(cohort, self.run_context)
        self.fitted = run_on_valid_charts(cohort, lambda valid: self._fit_pipeline(valid, task))
        return self

    def predict_proba(self, cohort: Any) -> dict[str, np.ndarray]:
        """Return each label's risks, or estimates and limits, as encounters by `classes`.

        `cohort` is a `Cohort`, or one table as a data frame or a path. It is read by the model's
        `input_schema`, whatever rules it was built with. A chart that cannot be scored has a row
        of NaN, and the reason is logged.
        """
        if not isinstance(cohort, Cohort):
            cohort = read_scoring_frame(cohort, self.input_schema)
            self.warn_about_missing_modalities(cohort)
        cohort = conform_cohort(cohort, self.input_schema)
        scored, values = run_on_valid_charts(
            cohort, lambda valid: (valid, self.fitted.omit_unused_texts().predict(valid).values)
        )
        if scored.faults:
            is_scored = cohort.encounters["id"].is_in(scored.encounters["id"].implode()).to_numpy()
            rows = is_scored.cumsum() - 1
            values = [np.where(is_scored[:, None], array[rows], np.nan) for array in values]
        return {label.name: array for label, array in zip(self.labels, values, strict=True)}

    def predict(self, cohort: Any) -> dict[str, np.ndarray]:
        """Return the predicted class, cause or number of each encounter of `cohort`, by label.

        An invalid chart has "", or NaN for a number.
        """
        decisions, arrays = self.fitted.decide(list(self.predict_proba(cohort).values())), {}
        for label, y in zip(self.labels, decisions.T, strict=True):
            values = get_outcome(label).format_targets(y)
            arrays[label.name] = (
                values.to_numpy(writable=True)
                if values.dtype.is_numeric()
                else values.fill_null("").to_numpy().astype(str)
            )
        return arrays

    def describe(self) -> dict[str, Any]:
        """Return the settings, pretrained models and thresholds, as JSON values."""
        return self.fitted.describe()

    def save(self, folder: str | os.PathLike[str], *, hashes: bool = True) -> None:
        """Write the model to `folder` as JSON and safetensors, with no data of a single patient.

        With `hashes`, the salted hashes by which `evaluate` and `explain` recognise training
        patients are written to a separate file, outside `folder`.
        """
        models = self.fitted.pipeline.models | get_extractor_pins(self.input_schema.questions)
        content = {
            "chartfuse": version("chartfuse"),
            **self.describe(),
            "task": self.task.model_dump(mode="json", exclude_defaults=True),
            **self.input_schema.to_json(),
            "workspace": provenance.dump_settings(self.run_context, self.task, models),
            **self.fitted.to_state(),
        }
        if not hashes:
            content["extras"] = {**self.extras, "training": remove_hashes(self.extras["training"])}
        write_model(Path(folder), content)

    def with_fitted(self, fitted: FittedPipeline) -> Self:
        """Return a model with the same settings and pretrained models, whose fit is `fitted`."""
        model = copy(self)
        model.fitted = fitted
        return model

    def with_input_schema(self, input_schema: InputSchema) -> Self:
        """Return a model that reads charts by `input_schema`, and is otherwise the same."""
        pipeline = replace(self.fitted.pipeline, input_schema=input_schema)
        return self.with_fitted(replace(self.fitted, pipeline=pipeline))

    @classmethod
    def restore(
        cls, content: dict[str, Any], run_context: RunContext, input_schema: InputSchema
    ) -> Self:
        """Rebuild the model that saved `content`, with `run_context` and `input_schema`."""
        settings = {**content["settings"], "method": content["method"]}
        model = cls(content["name"], settings, run_context, content["seed"])
        model._ignored_keys = []  # A saved model lists every key, whether or not a user set it.
        learner = model._create_learner(Task.parse(content["task"], "the saved task"))
        modalities, models = tuple(content["modalities"]), content["models"]
        input_schema = bind_extractor(input_schema, model.name, run_context)
        pipeline = Pipeline(model.name, model.spec, learner, modalities, input_schema, models)
        model.fitted = pipeline.restore(content)
        return model

    def select_modalities(self, cohort: Cohort) -> Cohort:
        """Return `cohort` with only the modalities that the method and its settings allow."""
        allowed = self.settings.modalities
        selected = cohort if allowed is None else cohort.only(allowed)
        extras = cohort.extras if registry.EXTRAS in self.spec.modalities else ()
        return selected.only({*self.spec.modalities, *extras}.intersection(selected.modalities))

    def list_missing_inputs(self, cohort: Cohort, task: Task) -> list[str]:
        """List the inputs that the method requires for `task` and cannot read from `cohort`."""
        tagger = self.run_context.models.get_model_name("tagger", task.language)
        return self.spec.list_missing_inputs(self.select_modalities(cohort).modalities, tagger)

    def list_unsupported_labels(self, labels: Sequence[Label]) -> list[str]:
        """List the names of those of `labels` whose kind the method cannot predict."""
        requires_classes = self.spec.import_learner().requires_classes
        return [x.name for x in labels if requires_classes and not get_outcome(x).answer_names]

    def check_labels(self, labels: Sequence[Label]) -> None:
        """Raise `InputError` if the method cannot predict one of `labels`."""
        if names := self.list_unsupported_labels(labels):
            raise InputError(
                f"The method {self.name} only chooses among classes, so it cannot predict "
                f"{', '.join(map(repr, names))}. Choose a trained method, such as auto or moma."
            )

    def warn_about_ignored_settings(self) -> None:
        """Log a warning for each key that the user set and the method ignores."""
        for key in self._ignored_keys:
            log.warning(
                "methods.%s.%s has no effect on the method %s. Remove it.",
                self.name,
                key,
                self.spec.name,
            )

    def warn_about_missing_modalities(self, cohort: Cohort) -> None:
        """Log a warning if no encounter of `cohort` has a modality that the model reads."""
        if missing := set(self.modalities) - {*cohort.modalities, "variables", "entities"}:
            log.warning(
                "The model was trained with %s, and none of these encounters has any. If they "
                "exist, name their table in a study file and score that.",
                " and ".join(sorted(missing)),
            )

    def build_pipeline(self, cohort: Cohort, task: Task) -> Pipeline:
        """Configure the method for `cohort` and `task`, and run every check that is quick."""
        selected = self.select_modalities(cohort)
        if missing := self.list_missing_inputs(cohort, task):
            required = " and ".join(missing)
            available = ", ".join(selected.modalities) or "nothing that it reads"
            raise InputError(
                f"The method {self.name} needs {required}, and it is given {available}."
            )
        self.warn_about_ignored_settings()
        # Methods with the same modalities share one schema, and so the features made by it.
        key = ("input schema", *selected.modalities)
        input_schema = self.run_context.memoize(cohort, key, lambda: InputSchema.fit(selected))
        input_schema = bind_extractor(input_schema, self.name, self.run_context)
        selected.require_valid_charts()
        learner = self._create_learner(apply_ready_task(task)).configure(selected)
        models = provenance.pin_models(provenance.locate_models(learner, selected))
        return Pipeline(self.name, self.spec, learner, selected.modalities, input_schema, models)

    def _create_learner(self, task: Task) -> Learner[Any]:
        return self.spec.import_learner()(self.settings, task, self.run_context, self.seed)

    def _fit_pipeline(self, cohort: Cohort, task: Task) -> FittedPipeline:
        targets = build_targets(apply_ready_task(task), cohort)
        self.check_labels(targets.labels)
        rows = cohort.sort_rows_by_id(np.flatnonzero(targets.is_known.any(axis=1)))
        cohort = cohort.take(rows)
        pipeline = self.build_pipeline(cohort, task)
        fitted = pipeline.fit(pipeline.prepare(cohort).inputs, targets.take(rows)).fitted
        training = describe_training(pipeline.input_schema.values.apply(cohort))
        inputs = InputReference.fit(pipeline.select_inputs(cohort))
        display = build_display_reference(pipeline.select_inputs(cohort))
        extras = {"training": training, "inputs": inputs, "display": display}
        return replace(fitted, extras={**fitted.extras, **extras})


def _list_label_columns(task: Task) -> list[str]:
    """Return the columns that `task` reads, which are no variables by default."""
    task = apply_ready_task(task)
    columns = [*task.labels, *task.comparators]
    for label in task.label.values():
        limits = label.horizon, label.follow_up_until, label.end
        columns += [*label.source_columns, *filter(None, limits)]
    return columns
