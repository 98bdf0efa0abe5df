"""The mentions in a cohort's notes, from the same source in training and in scoring."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from chartfuse.cohort import Cohort
from chartfuse.engines.hub import ModelFiles
from chartfuse.entities.tags import PRESENT
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import InputError

MentionSource = Literal["annotations", "tagger"]
_TAGGER_SCHEMA = pl.Schema(
    {"note": pl.UInt32, "start": pl.Int64, "end": pl.Int64, "type": str, "assertion": str}
)


@dataclass(frozen=True)
class MentionFinder:
    """Reads the mentions in notes in `language` from `source`."""

    source: MentionSource
    language: str

    @classmethod
    def from_cohort(
        cls,
        cohort: Cohort,
        run_context: RunContext,
        language: str,
        requested_source: MentionSource | Literal["auto"],
        training_source: MentionSource | None,
    ) -> MentionFinder:
        """Return the finder for `cohort`, or raise `InputError` if its source is unavailable.

        A fitted model keeps its `training_source`. Otherwise `requested_source` applies, and
        "auto" prefers annotations to the tagger of `run_context` for `language`.
        """
        if training_source == "annotations" and len(cohort.notes) and not cohort.annotated:
            raise InputError(
                "This model was trained on annotated entities, and these notes have no "
                "annotations. Provide them as data.entities, or train with models.tagger."
            )
        if training_source:
            return cls(training_source, language)
        if "entities" in cohort.modalities and requested_source != "tagger":
            return cls("annotations", language)
        if requested_source != "annotations" and run_context.models.get_model_name(
            "tagger", language
        ):
            return cls("tagger", language)
        raise InputError(
            "This method needs entities in the notes. Provide BRAT annotations as data.entities, "
            "or a tagger as models.tagger (`chartfuse entities train` creates one)."
        )

    def locate_models(self, run_context: RunContext) -> dict[str, ModelFiles]:
        """Return the tagger of `run_context` under its role, if it is the source."""
        if self.source == "annotations":
            return {}
        from chartfuse.entities.tagger import check_tagger

        return {"tagger": check_tagger(run_context.model_pool.get_files("tagger", self.language))}

    def find_mentions(self, cohort: Cohort, run_context: RunContext) -> pl.DataFrame:
        """Return the sorted mentions of `cohort`, tagged through `run_context` if necessary.

        The columns are note (an index of `cohort.notes`), start, end, type, code and assertion.
        A negated or uncertain mention has a separate type, such as `Symptom/negated`.
        """
        if self.source == "annotations":
            notes = cohort.notes.select("note_id").with_row_index("note")
            mentions = notes.join(cohort.entities, on="note_id").drop("note_id")
        else:
            mentions = self._run_tagger(cohort, run_context)
        assertion = pl.col("assertion").fill_null(PRESENT)
        suffix = pl.when(assertion != PRESENT).then("/" + assertion).otherwise(pl.lit(""))
        mentions = mentions.with_columns(pl.col("type") + suffix, assertion)
        return mentions.sort("note", "start", "end", "type", "code")

    def _run_tagger(self, cohort: Cohort, run_context: RunContext) -> pl.DataFrame:
        from chartfuse.entities.tagger import tag_texts

        files = self.locate_models(run_context)["tagger"]
        by_note = tag_texts(cohort.notes["text"].to_list(), files, run_context)
        rows = [(note, *mention) for note, mentions in enumerate(by_note) for mention in mentions]
        table = pl.DataFrame(rows, _TAGGER_SCHEMA, orient="row")
        return table.with_columns(code=pl.lit(None, pl.String))
