"""Hashes that decide whether two commands concern the same study, and whether a fit is current.

None depends on the order of rows or on the directory that the data is in.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl

import chartfuse
from chartfuse.cohort import Cohort
from chartfuse.cohort.cohort import MODALITIES
from chartfuse.engines.hub import hash_file
from chartfuse.evaluation.splits import Splits
from chartfuse.labels.targets import Targets
from chartfuse.methods.pipeline import Pipeline
from chartfuse.outcomes.registry import get_outcome
from chartfuse.runtime.cache import compute_cache_key

_WEIGHT_DECIMALS = 6


def fingerprint_data(cohort: Cohort) -> str:
    """Hash all that a method can read of `cohort`; of each image, the name and the file size."""
    ids = cohort.encounters["id"]
    tables = {name: getattr(cohort, name) for name in ("encounters", *MODALITIES)} | cohort.extras
    if cohort.variables.width:
        tables["variables"] = pl.DataFrame([ids, cohort.variables.hash_rows().alias("values")])
    images = pl.Series(map(_describe_image, cohort.images["path"]), dtype=pl.String)
    tables["images"] = cohort.images.with_columns(path=images)
    id_hashes = ids.hash()
    for name, table in tables.items():
        if name != "variables" and "row" in table.columns:
            tables[name] = table.with_columns(row=id_hashes.gather(table["row"]))
    return compute_cache_key(
        {name: _hash_table(table) for name, table in tables.items()},
        list(cohort.variable_kinds.items()),
    )


def fingerprint_validation(cohort: Cohort, targets: Targets, splits: Splits) -> dict[str, str]:
    """Hash the `labels` of `targets` and the `split` of `splits`, by encounter of `cohort`."""
    ids = cohort.encounters["id"]
    arrays = [targets.y]
    if targets.weights is not None:
        arrays.append(targets.weights.round(_WEIGHT_DECIMALS))
    return {
        "labels": compute_cache_key(
            [(label.name, get_outcome(label).output_names) for label in targets.labels],
            [_hash_table(pl.DataFrame(array, orient="row").with_columns(ids)) for array in arrays],
        ),
        "split": compute_cache_key(
            splits.kind,
            [
                _hash_table(ids.gather(rows).to_frame())
                for fold in splits.folds
                for rows in (fold.train, fold.test)
            ],
        ),
    }


def fingerprint_fit(
    pipeline: Pipeline, cohort: Cohort, study_fingerprint: str, directory: Path
) -> str:
    """Hash all that determines the results of `pipeline`, with its saved files in `directory`.

    `study_fingerprint` covers the data, labels and split of `cohort`.
    """
    learner = pipeline.learner
    tables = (
        learner.settings,
        learner.task,
        learner.run_context.models,
        learner.run_context.agents,
    )
    images = sorted(cohort.images["path"]) if "vision" in pipeline.models else ()
    package = Path(chartfuse.__file__).parent
    source_files = [path for pattern in ("*.py", "*.toml") for path in package.rglob(pattern)]
    return compute_cache_key(
        study_fingerprint,
        [pipeline.spec.name, learner.seed, pipeline.models, cohort.layout, cohort.annotated],
        [table.model_dump(mode="json") for table in tables],
        [
            hash_file(path)
            for path in (*images, *sorted(directory.glob("*")), *sorted(source_files))
        ],
    )


def _describe_image(path: str | None) -> str | None:
    """Reading every image would cost a run that uses none of them far more than its own work."""
    with suppress(OSError):
        return path and f"{Path(path).name} {Path(path).stat().st_size}"
    return None


def _hash_table(table: pl.DataFrame) -> int:
    if table.is_empty():
        return 0
    # The sum wraps around, and is independent of the order of rows.
    return int(table.hash_rows().to_numpy().sum(dtype=np.uint64))
