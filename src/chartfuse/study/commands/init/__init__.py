"""`chartfuse init`: a study file for a table, a directory of tables or a standard source."""

import os
from collections.abc import Sequence
from pathlib import Path

from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import Overrides, apply_overrides
from chartfuse.study.commands.init.draft import StudyDraft
from chartfuse.study.commands.init.standard import detect_standard_format, draft_standard_study
from chartfuse.study.commands.init.tables import draft_tabular_study
from chartfuse.study.output_files import write_text


def init(
    data: str | os.PathLike[str],
    labels: str | Sequence[str],
    out: str | os.PathLike[str] = "study.toml",
    *,
    overrides: Overrides | None = None,
    force: bool = False,
) -> Path:
    """Write a commented study file for `data`, and return its path.

    `data` is a table, a directory of tables, or a MIMIC-IV, OMOP, MEDS or FHIR source. `labels`
    names the column or columns to predict. `out` is the file to write, or a directory in which to
    write study.toml. `overrides` sets study keys, which replace the inferred ones. An existing
    study file is replaced only if `force` is true.
    """
    source, output_path = Path(data).absolute(), Path(out)
    if output_path.is_dir() or not output_path.suffix:
        output_path /= "study.toml"
    if output_path.exists() and output_path.resolve().suffix != ".toml":
        raise InputError(f"--out: {output_path} exists and is not a study file. Name a .toml file.")
    if output_path.exists() and not force:
        raise InputError(
            f"{output_path} exists. Name another file with --out, or replace it: --force."
        )
    label_names = [labels] if isinstance(labels, str) else list(labels)
    draft = StudyDraft(output_path.parent.resolve(), apply_overrides({}, overrides))
    if standard := draft.overrides.get("data", {}).get("format") or detect_standard_format(source):
        draft_standard_study(draft, source, standard, label_names)
    else:
        draft_tabular_study(draft, source, label_names)
    write_text(draft.to_toml(), output_path)
    return output_path
