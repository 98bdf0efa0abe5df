"""The names of OMOP concepts, and which of them mark a row as billed."""

import polars as pl

from chartfuse.readers.standards.extract import StandardExtract

# Extracts often come without the vocabulary, which has its own licence.
_COMMON_CONCEPTS = {
    8507: "MALE",
    8532: "FEMALE",
    9201: "Inpatient Visit",
    9202: "Outpatient Visit",
    9203: "Emergency Room Visit",
    262: "Emergency Room and Inpatient Visit",
    32835: "EHR Pathology report",
    32878: "Reference lab",
}
_BILLING_VOCABULARY = r"(?i)^(?:ICD(?:9|10)|(?:MDC|APC|Revenue Code)$)|DRG"
_BILLING_NAME = r"(?i)\bDRG\b|diagnosis.related group"
"""With `_BILLING_VOCABULARY`, the concepts that coders assign: ICD codes, DRGs and the like."""
_BILLING_TYPES = (
    *(32810, 32811, 32812, 32814, 32816, 32821),  # claim, cost record, EHR billing record
    *range(32844, 32847),  # facility claim
    *range(32852, 32856),  # hospital cost, inpatient claim
    *range(32859, 32862),  # outpatient claim
    *(32867, 32868, 32869),  # payer system record, pharmacy claim
    *range(32871, 32877),  # professional claim, provider charges
    *(32881, 32886),  # derived from claims, vision claim
    *(32019, 32823),  # EHR billing diagnosis, EHR discharge record
)
_LEGACY_CLAIM_TYPES = (*range(38000183, 38000245), *range(38000248, 38000275))
"""Positions in a claim's header or detail, from the type vocabularies replaced in 2020."""
_COST_CONTAINMENT = 4296248
"""The observation whose value is a DRG."""


class Concepts:
    """The `concept` table of `extract`, indexed by concept id.

    It is sorted once, because a join would hash millions of concepts again for every batch.
    """

    def __init__(self, extract: StandardExtract) -> None:
        table = extract.read_optional_table(
            "concept", "concept_id concept_name vocabulary_id?"
        ).select(
            id=pl.col("concept_id").cast(pl.Int64, strict=False),
            name="concept_name",
            is_billing=pl.col("vocabulary_id").str.contains(_BILLING_VOCABULARY)
            | pl.col("concept_name").str.contains(_BILLING_NAME),
        )
        common = pl.DataFrame(
            {"id": list(_COMMON_CONCEPTS), "name": list(_COMMON_CONCEPTS.values())}
        )
        self._table = pl.concat([table, common], how="diagonal").filter(pl.col("id") != 0)
        self._table = self._table.sort("id", maintain_order=True)

    def get_names(self, concept_ids: pl.Series) -> pl.Series:
        """Return the names of `concept_ids`; null for concept 0 (no match) and unlisted ones."""
        return self._get_attribute(concept_ids, "name")

    def is_billed(self, batch: pl.DataFrame, prefix: str) -> pl.Series:
        """Return which rows of `batch` come from billing, by the concept columns of `prefix`."""
        type_ids = batch[f"{prefix}_type_concept_id"].cast(pl.Int64, strict=False)
        billed = type_ids.is_in(_BILLING_TYPES)
        # A claim line has no result, and ETLs such as Synthea's give these types to vital signs.
        if prefix != "measurement":
            billed |= type_ids.is_in(_LEGACY_CLAIM_TYPES)
        for column in batch.select(pl.selectors.ends_with("concept_id")):
            billed |= column == str(_COST_CONTAINMENT)
            billed |= self._get_attribute(column, "is_billing").fill_null(False)
        return billed.fill_null(False)

    def _get_attribute(self, concept_ids: pl.Series, attribute: str) -> pl.Series:
        ids = concept_ids.cast(pl.Int64, strict=False).fill_null(0)
        indices = self._table["id"].search_sorted(ids, side="left").clip(0, len(self._table) - 1)
        return self._table[attribute][indices].set(self._table["id"][indices] != ids, None)
