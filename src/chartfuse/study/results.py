"""The results of a run or an external validation."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from rich.console import RenderableType

from chartfuse.agents.evidence.sources import count_flags_by_agent
from chartfuse.cohort import Cohort
from chartfuse.cohort.faults import Faults
from chartfuse.cohort.identifiers import restore_id_type
from chartfuse.cohort.schema.input_schema import get_prediction_interval
from chartfuse.diagnostics.checks import collect_findings
from chartfuse.diagnostics.finding import condense_findings
from chartfuse.evaluation.alarms import tabulate_alarms
from chartfuse.evaluation.assessment import HeldOutPredictions
from chartfuse.evaluation.evaluation import Evaluation
from chartfuse.evaluation.model_tables import MODEL_TABLES, tabulate_models
from chartfuse.evaluation.operating_points import (
    assess_operating_points,
    flag_held_out,
    tabulate_operating_points,
)
from chartfuse.evaluation.splits import Splits
from chartfuse.labels.dates import read_outcome_times
from chartfuse.labels.targets import Targets
from chartfuse.parsing.durations import parse_duration
from chartfuse.report.blocks import Figure
from chartfuse.report.input import ReportInput
from chartfuse.report.points_page import render_points_page
from chartfuse.report.rendering import embed_in_iframe
from chartfuse.report.report import collect_figures, render_report, render_report_files
from chartfuse.report.terminal import render_summary
from chartfuse.run_context import RunContext
from chartfuse.runtime.timings import StageTiming, Timings
from chartfuse.study.comparators import predict_comparators
from chartfuse.study.output_files import (
    add_prediction_times,
    tabulate_predictions,
    write_csv,
    write_left_out,
    write_optional_csv,
    write_optional_text,
    write_text,
    write_timings,
)
from chartfuse.study.study_file import Study

_COHORT_SELECTION_KEYS = {"where", "lookback", "time", "derive"}
_METHOD_TABLES = ("task", "models", "agents")
"""The tables that can change between runs of one study, and so between its methods."""
_PREDICTIONS_SCHEMA = dict.fromkeys(
    ("id", "method", "label", "fold", "truth", "predicted", "class"), pl.String
) | {"probability": pl.Float64}


class Results:
    """The results of `run` or `evaluate`. A notebook displays them as the report.

    They are the results of `study` on `cohort`, whose `targets` are held out by `splits`.
    `run_context` supplies the timings, and `out` is the directory that they are written to.
    """

    def __init__(
        self,
        study: Study,
        cohort: Cohort,
        targets: Targets,
        splits: Splits,
        run_context: RunContext,
        out: Path,
    ) -> None:
        self.out = Path(out)
        """The output directory, which holds report.html and the saved models."""
        self.earlier_stages: dict[str, StageTiming] = {}
        """The timings of earlier commands whose results are kept."""
        self.evaluation = Evaluation(
            cohort,
            targets,
            splits,
            seed=study.run.seed,
            subgroups=study.validation.subgroups,
            primary=study.run.primary,
            baseline=study.run.baseline,
        )
        self._run_context, self._study = run_context, study
        data = cohort.layout | study.data.model_dump(
            mode="json", include=_COHORT_SELECTION_KEYS, exclude_defaults=True
        )
        with run_context.timings.measure_stage("report"):
            self.run = ReportInput(
                self.evaluation,
                study.task.question,
                {"data": data} | study.dump_settings(),
                run_context.timings,
                study.synthetic,
                [*condense_findings(collect_findings(cohort, targets))],
            )
        self.run.operating_points = {}

    def add_predictions(self, held_out: HeldOutPredictions) -> None:
        """Assess a method's `held_out` predictions, in place of any that it had."""
        generations = held_out.generations
        with self._run_context.timings.measure_stage("report"):
            evidence = token_counts = None
            if generations:
                evidence = count_flags_by_agent(
                    self.evaluation.cohort,
                    generations,
                    self._study.task.language,
                    self._run_context,
                )
                counts = np.array(
                    [
                        (generation.prompt_tokens, generation.new_tokens)
                        for generation in generations
                    ]
                )
                token_counts = counts.sum(axis=0).tolist()
            self._set_method(held_out, evidence, token_counts, self.run.settings)

    def add_comparators(self) -> None:
        """Assess the study's `task.scores` and `task.risks`, and list them after the methods.

        They are left out while no method has results, since none can be the selected model.
        """
        evaluation, task = self.evaluation, self._study.task
        assessments = evaluation.assessments
        if assessments and not assessments.keys() >= set(task.comparators):
            data = evaluation.cohort, evaluation.targets, evaluation.splits, evaluation.seed
            for held_out in predict_comparators(task, *data):
                self.add_predictions(held_out)
        for name in filter(assessments.__contains__, task.comparators):
            assessments[name] = assessments.pop(name)

    def make_record(self, method: str) -> dict[str, Any]:
        """Return all that `restore_record` needs of `method`, as JSON values and arrays."""
        held_out = self.evaluation.assessments[method].held_out
        return {
            "ids": self.evaluation.cohort.encounters["id"].gather(held_out.rows).to_list(),
            "held_out": vars(held_out) | {"rows": [], "generations": []},
            "evidence": self.run.evidence.get(method),
            "token_counts": self.run.token_counts.get(method),
            "settings": {table: self.run.settings.get(table) for table in _METHOD_TABLES},
        }

    def restore_record(self, record: dict[str, Any]) -> None:
        """Add the method of a `record` from `make_record`, if it covers every held-out encounter.

        Its predictions for charts that were later found invalid are dropped.
        """
        rows = self.evaluation.splits.test_rows
        index_by_id = {encounter_id: index for index, encounter_id in enumerate(record["ids"])}
        ids = self.evaluation.cohort.encounters["id"].gather(rows)
        indices = [index_by_id.get(encounter_id, -1) for encounter_id in ids]
        if -1 in indices:
            return
        fields = record["held_out"]
        arrays = {name: np.array(fields[name])[indices] for name in ("folds", "predicted")}
        probabilities = [np.array(table)[indices] for table in fields["probabilities"]]
        held_out = HeldOutPredictions(
            **fields | arrays | {"rows": rows, "probabilities": probabilities}
        )
        with self._run_context.timings.measure_stage("report"):
            self._set_method(
                held_out, record["evidence"], record["token_counts"], record["settings"]
            )

    def _set_method(
        self,
        held_out: HeldOutPredictions,
        evidence: dict[str, Counter[str]] | None,
        token_counts: list[int] | None,
        settings: dict[str, Any],
    ) -> None:
        run, method = self.run, held_out.method
        self.evaluation.add_predictions(held_out)
        run.alarms[method] = self._tabulate_alarms(method)
        assessment = self.evaluation.assessments[method]
        run.operating_points[method] = {
            label: assess_operating_points(assessment, label) for label in assessment.labels
        }
        for by_method in (run.evidence, run.token_counts):
            by_method.pop(method, None)
        if evidence is not None and token_counts:
            run.evidence[method] = {agent: Counter(counts) for agent, counts in evidence.items()}
            run.token_counts[method] = (token_counts[0], token_counts[1])
        run.earlier_settings[method] = {
            table: settings[table]
            for table in _METHOD_TABLES
            if settings.get(table) != run.settings.get(table)
        }

    def _tabulate_alarms(self, method: str) -> list[pl.DataFrame]:
        """Return the alarms of `method` for each label of two classes, if predictions repeat."""
        cohort = self.evaluation.cohort
        if not (interval := parse_duration(get_prediction_interval(cohort.layout))):
            return []
        assessment, tables = self.evaluation.assessments[method], []
        for name in (x.label.name for x in self.evaluation.outcomes if len(x.answer_names) == 2):
            if not len(assessment.labels[name].rows):
                continue
            settings = self._study.task.label.get(name)
            times = (
                read_outcome_times(cohort, name, settings) if settings and settings.event else None
            )
            tables.append(tabulate_alarms(cohort, assessment, name, times, interval))
        return tables

    def record_failure(
        self, method: str, message: str, *, has_earlier_results: bool = False
    ) -> None:
        """Record that `method` failed with `message`. If it `has_earlier_results`, they stay."""
        self.failures[method] = message
        if not has_earlier_results:
            self.evaluation.assessments.pop(method, None)
        elif method in self.evaluation.assessments:
            self.run.cautions.append(
                f"The method {method} failed in this run. Its results are from an earlier one."
            )

    @property
    def failures(self) -> dict[str, str]:
        """The error message of each method that failed, by method name."""
        return self.run.failures

    @property
    def left_out(self) -> Faults:
        """The reason why each invalid chart was left out, by encounter identifier."""
        return self.evaluation.cohort.faults

    @property
    def recommended(self) -> str | None:
        """The method with the best inner AUROC, or None if it is not shown to beat chance."""
        return self.evaluation.recommended

    @property
    def metrics(self) -> pl.DataFrame:
        """The rows of metrics.csv: each method's metrics, with their intervals."""
        return self.evaluation.tabulate_metrics()

    @property
    def thresholds(self) -> pl.DataFrame:
        """The rows of thresholds.csv: the held-out performance of each operating point."""
        points = self.run.operating_points
        return tabulate_operating_points({x: points[x] for x in self.evaluation.assessments})

    @property
    def importance(self) -> pl.DataFrame:
        """The rows of importance.csv: the inputs that drive each method, from the largest."""
        return tabulate_models(self.evaluation, "importance")

    @property
    def effects(self) -> pl.DataFrame:
        """The rows of effects.csv: the effect curves of the main numbers."""
        return tabulate_models(self.evaluation, "effects")

    @property
    def coefficients(self) -> pl.DataFrame:
        """The rows of coefficients.csv: the odds ratios of each regression, or their analogues."""
        return tabulate_models(self.evaluation, "coefficients")

    @property
    def points(self) -> pl.DataFrame:
        """The rows of points.csv: the items of a `points` model."""
        return tabulate_models(self.evaluation, "points")

    @property
    def points_to_risk(self) -> pl.DataFrame:
        """The rows of points_to_risk.csv: the prediction for each total of a `points` model."""
        return tabulate_models(self.evaluation, "points_to_risk")

    @property
    def alarms(self) -> pl.DataFrame:
        """The rows of alarms.csv, which only repeated predictions of two classes have."""
        return self.run.tabulate_alarms()

    @property
    def differences(self) -> pl.DataFrame:
        """Each method's metrics minus the baseline's, with `low`, `high`, `p` and `p_holm`."""
        return self.evaluation.tabulate_differences()

    @property
    def predictions(self) -> pl.DataFrame:
        """The rows of predictions.csv: each method's held-out predictions."""
        frames = [
            self._tabulate_held_out(assessment.held_out)
            for assessment in self.evaluation.assessments.values()
        ]
        frame = pl.concat(frames or [pl.DataFrame(schema=_PREDICTIONS_SCHEMA)], how="diagonal")
        frame = frame.select(*_PREDICTIONS_SCHEMA, pl.exclude(*_PREDICTIONS_SCHEMA))
        cohort = self.evaluation.cohort
        return restore_id_type(add_prediction_times(frame, cohort), cohort)

    @property
    def figures(self) -> dict[str, Figure]:
        """The figures of the full report, by title. A notebook displays each one."""
        return collect_figures(self.run)

    def _tabulate_held_out(self, held_out: HeldOutPredictions) -> pl.DataFrame:
        targets = self.evaluation.targets
        flags = [
            flag_held_out(held_out, label.name, risks)
            if self._study.task.get_threshold_rule(label.name)
            else None
            for label, risks in zip(targets.labels, held_out.probabilities, strict=True)
        ]
        table = tabulate_predictions(
            self.evaluation.cohort.encounters["id"].gather(held_out.rows),
            targets.labels,
            held_out.probabilities,
            held_out.predicted,
            targets.y[held_out.rows],
            flags,
            fold=pl.Series(np.asarray(held_out.folds, dtype=str)),
        ).with_columns(method=pl.lit(held_out.method))
        return table.drop_nulls("predicted") if held_out.is_comparator else table

    def write(self) -> None:
        """Write the tables, the reports and the timings to `out`."""
        timings = self._run_context.timings
        with timings.measure_stage("report"):
            self.run.timings = Timings()
            self.run.timings.stages = self.earlier_stages | timings.stages
            self.evaluation.is_complete = not self.run.pending
            write_csv(self.metrics, self.out / "metrics.csv")
            write_csv(self.predictions, self.out / "predictions.csv")
            for name in ("alarms", "thresholds", *MODEL_TABLES):
                write_optional_csv(getattr(self, name), self.out / f"{name}.csv")
            write_optional_text(render_points_page(self.run), self.out / "points.html")
            write_left_out(self.left_out, self.out)
            for name, text in self._render_files().items():
                write_text(text, self.out / name)
        write_timings(self.run.timings.stages, self.out / "timings.csv")

    def _render_files(self) -> dict[str, str]:
        return render_report_files(self.run)

    def format_headline(self) -> RenderableType:
        """Return the main results as a table that Rich can print."""
        return render_summary(self.run)

    def __repr__(self) -> str:
        return f"<Results of {', '.join(self.evaluation.assessments) or 'no method'} in {self.out}>"

    def _repr_html_(self) -> str:
        """A notebook shows the report."""
        return embed_in_iframe(render_report(self.run))
