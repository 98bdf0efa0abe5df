"""`chartfuse run`: fitting and validating each method of a study, and writing the results."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chartfuse.agents.extraction.extractor import extract_variables
from chartfuse.cohort import Cohort
from chartfuse.cohort.faults import InvalidChartsError
from chartfuse.cohort.isolation import run_on_valid_charts
from chartfuse.diagnostics.patients import infer_patients
from chartfuse.engines.hub import ModelUnavailableError
from chartfuse.evaluation.splits import make_splits
from chartfuse.methods.factory import describe_estimator
from chartfuse.methods.model import Model
from chartfuse.methods.pipeline import Pipeline
from chartfuse.outcomes.targets import build_targets
from chartfuse.run_context import RunContext
from chartfuse.runtime.cache import compute_cache_key
from chartfuse.runtime.errors import InputError, describe_error
from chartfuse.runtime.progress import log
from chartfuse.runtime.settings import Overrides, parse_overrides
from chartfuse.study.agent_audit import audit_agents
from chartfuse.study.comparators import check_comparator_names, read_comparators
from chartfuse.study.cross_validator import CrossValidator
from chartfuse.study.estimate import ConfirmCallback, announce_estimate, estimate_run
from chartfuse.study.fingerprints import fingerprint_data, fingerprint_fit, fingerprint_validation
from chartfuse.study.results import Results
from chartfuse.study.results_directory import ResultsDirectory, open_results_directory
from chartfuse.study.study_file import Study, StudySource

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

type MethodList = str | Sequence[str | BaseEstimator] | Mapping[str, str | BaseEstimator]


def run(
    study: StudySource,
    out: str | os.PathLike[str],
    *,
    methods: MethodList | None = None,
    limit: int | None = None,
    overrides: Overrides | None = None,
    confirm: ConfirmCallback | None = None,
    replace: bool = False,
) -> Results:
    """Fit and validate the methods of `study`, and write the results to the directory `out`.

    `study` is a study file, its directory, or its tables as a dictionary. `methods` names the
    methods to run, in place of the study's `run.methods`. A method that fails does not stop the
    others, and is listed in `Results.failures`. `limit` is the size of a seeded sample of
    encounters. `overrides` sets study keys, as in `{"agents.max_tokens": 64}`. `confirm` is a
    function that is called with a question before a run of over an hour, and returns whether to
    continue.

    `methods` can also hold scikit-learn classifiers and regressors, in a list or in a dictionary
    that names them. They are validated like any method, and are not saved.

    The new results are added to any results of the same study in `out`. Another study's results
    raise `InputError`, unless `replace` is true, which deletes them.
    """
    method_override = {} if methods is None else _convert_methods(methods)
    parsed_study, path = (
        Study.read(study, {**parse_overrides(overrides), **method_override}),
        Path(out),
    )
    cohort = parsed_study.read_cohort(limit)
    names = parsed_study.list_method_names(cohort)
    with (
        open_results_directory(
            path, cohort, [parsed_study], replace=replace, methods=names
        ) as directory,
        closing(parsed_study.create_run_context(path / "cache")) as run_context,
    ):
        cohort = extract_variables(cohort, run_context)
        run_methods = partial(_run_methods, parsed_study, run_context, directory, confirm)
        return run_on_valid_charts(infer_patients(cohort, parsed_study.task.labels), run_methods)


def _convert_methods(methods: MethodList) -> dict[str, Any]:
    """Return the study keys that run `methods`."""
    if isinstance(methods, str):
        return {"run.methods": methods}
    if not isinstance(methods, Mapping):
        items = (
            [methods]
            if hasattr(methods, "fit") or not isinstance(methods, Iterable)
            else [*methods]
        )
        names = [item if isinstance(item, str) else type(item).__name__ for item in items]
        if any(not isinstance(x, str) and names.count(type(x).__name__) > 1 for x in items):
            raise InputError(
                "methods has two estimators of one class. Name them in a dictionary, as in "
                'methods={"shallow": first, "deep": second}.'
            )
        methods = dict(zip(names, items, strict=True))
    keys: dict[str, Any] = {"run.methods": list(methods)}
    for name, item in methods.items():
        if not isinstance(item, str):
            keys |= {f"methods.{name}.{key}": x for key, x in describe_estimator(item).items()}
        elif item != name:
            keys[f"methods.{name}.method"] = item
    return keys


def _run_methods(
    study: Study,
    run_context: RunContext,
    directory: ResultsDirectory,
    confirm: ConfirmCallback | None,
    cohort: Cohort,
) -> Results:
    """It is called again without any chart found invalid, so all methods have the same rows."""
    targets = build_targets(study.task, cohort)
    splits = make_splits(cohort, targets, study.validation, study.run.seed)
    validation = fingerprint_validation(cohort, targets, splits)
    directory.check_study(validation | {"model": ""})
    names = study.list_method_names(cohort, targets.labels)
    check_comparator_names(study.task, [*names, *directory.records])
    read_comparators(study.task, cohort, targets, splits)
    keeps_other_methods = bool(directory.records.keys() - set(names))
    if keeps_other_methods and directory.faults.keys() - cohort.faults.keys():
        raise InvalidChartsError(directory.faults)
    validator = CrossValidator(cohort, targets, splits, study.run.seed)
    pipelines, failures = _build_pipelines(study, names, run_context, validator.cohort)
    run_context.executor.check_cluster()
    results = Results(study, cohort, targets, splits, run_context, directory.path)
    size = f"{len(validator.cohort):,} {cohort.row_noun}"
    log.info("%s; methods: %s.", size, ", ".join(names))
    # The keys of [data] are saved in the model's input schema, even if they change no training row.
    data_keys = study.data.model_dump(mode="json")
    study_fingerprint = compute_cache_key(fingerprint_data(cohort), data_keys, validation)
    pipelines = {
        model: pipeline
        for model, pipeline in pipelines.items()
        if not _reuse_fit(pipeline, validator.cohort, study_fingerprint, directory)
    }
    announce_estimate(estimate_run(study, validator.cohort, pipelines), confirm)

    directory.start_writing(cohort.faults)
    if keeps_other_methods:
        results.earlier_stages = directory.earlier_stages
    for record in directory.records.values():
        results.restore_record(record)
    for name, message in failures.items():
        results.record_failure(name, message, has_earlier_results=name in directory.records)
    if not pipelines:
        _write_results(results, names, directory)
    while pipelines:
        # Each model is dropped once it is saved, and its features with it.
        model = next(iter(pipelines))
        try:
            _fit_method(
                model, pipelines.pop(model), validator, study_fingerprint, results, directory
            )
        except InvalidChartsError:
            raise
        except Exception as error:
            name, message = model.name, describe_error(error)
            results.record_failure(name, message, has_earlier_results=name in directory.records)
            log.warning("The method %s failed: %s", name, message)
        _write_results(results, names, directory)
    return results


def _build_pipelines(
    study: Study, names: list[str], run_context: RunContext, cohort: Cohort
) -> tuple[dict[Model, Pipeline], dict[str, str]]:
    """Return the methods that can run, and a message for each that lacks a pretrained model."""
    pipelines, errors = {}, {}
    for model in [study.create_model(name, run_context) for name in names]:
        try:
            pipelines[model] = model.build_pipeline(cohort, study.task)
        except ModelUnavailableError as error:
            errors[model.name] = error
    if not pipelines:
        raise next(iter(errors.values()))
    failures = {name: str(error) for name, error in errors.items()}
    for name, message in failures.items():
        log.warning("The method %s cannot run: %s", name, message)
    return pipelines, failures


def _reuse_fit(
    pipeline: Pipeline, cohort: Cohort, study_fingerprint: str, directory: ResultsDirectory
) -> bool:
    """Return whether the stored results of `pipeline` are current. If so, count them as cached."""
    record = directory.records.get(pipeline.name, {})
    model_directory = directory.get_model_directory(pipeline.name)
    if not record.get("fit") or record["fit"] != fingerprint_fit(
        pipeline, cohort, study_fingerprint, model_directory
    ):
        return False
    for name, item_count in record["stages"].items():
        with pipeline.learner.run_context.timings.measure_stage(name) as stage:
            stage.items, stage.cached = stage.items + item_count, stage.cached + item_count
    return True


def _fit_method(
    model: Model,
    pipeline: Pipeline,
    validator: CrossValidator,
    study_fingerprint: str,
    results: Results,
    directory: ResultsDirectory,
) -> None:
    timings, cohort = model.run_context.timings, validator.cohort
    items_before = timings.count_items()
    model_directory = directory.get_model_directory(model.name)
    with timings.measure_stage(model.name) as stage:
        held_out, model.fitted = validator.cross_validate(pipeline)
        stage.items = stage.items or len(cohort)
        if model.spec.can_be_saved:
            model.save(model_directory)
        if "aggregator" in pipeline.models:
            audit = audit_agents(model.fitted, held_out, validator, results.evaluation)
            held_out.description["agent_audit"] = audit
    stages = timings.count_items() - items_before
    if not model.spec.can_be_saved:
        directory.delete_model(model.name)  # An earlier run may have used the name.
        results.run.cautions.append(
            f"{model.name} is a scikit-learn estimator, so it was not saved."
        )
    results.add_predictions(held_out)
    directory.write_summaries(model.name, results.evaluation.cohort, held_out.generations)
    # Agents have their own cache, whose keys cover the engine. A plug-in may read any file.
    is_built_in = model.spec.learner.startswith("chartfuse.") and model.spec.can_be_saved
    is_reusable = is_built_in and not held_out.generations
    fit = is_reusable and fingerprint_fit(pipeline, cohort, study_fingerprint, model_directory)
    order = directory.records.get(model.name, {}).get("order", len(directory.records))
    record = {"fit": fit, "stages": stages, "cost": model.spec.cost.rank, "order": order}
    directory.write_record(model.name, record | results.make_record(model.name))


def _write_results(results: Results, names: list[str], directory: ResultsDirectory) -> None:
    assessments, records = results.evaluation.assessments, directory.records
    methods = assessments.keys() & records.keys()
    for name in sorted(methods, key=lambda name: itemgetter("cost", "order")(records[name])):
        assessments[name] = assessments.pop(name)
    results.add_comparators()
    results.run.pending = [
        name
        for name in dict.fromkeys([*names, *records])
        if name not in assessments and name not in results.failures
    ]
    results.write()
