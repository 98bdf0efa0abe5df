"""FHIR R4, as bulk NDJSON or as Bundles. A URL in the data is never fetched."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from chartfuse.cohort.flow import FlowStep
from chartfuse.readers.files import File, get_suffix, open_bytes
from chartfuse.readers.settings import DataSettings
from chartfuse.readers.source import Source
from chartfuse.readers.standards.admissions import get_replaced_columns
from chartfuse.readers.standards.extract import select_tables
from chartfuse.readers.standards.fhir.events import COLUMNS, CONVERTERS, ResourceConverter
from chartfuse.readers.standards.fhir.resource_index import ResourceIndex
from chartfuse.readers.standards.fhir.resources import SUFFIXES, FhirExport
from chartfuse.readers.standards.result_delays import ResultDelays
from chartfuse.readers.tables import Table
from chartfuse.readers.tables.table import batch_rows, open_records


def matches_format(path: Path, files: list[File]) -> bool:
    """Return whether one of the first JSON `files` of `path` contains a FHIR resource."""
    for file in [file for file in files if get_suffix(file) in SUFFIXES][:20]:
        with open_bytes(file) as stream:
            if b'"resourceType"' in stream.read(100_000):
                return True
    return False


def open_source(path: Path, data: DataSettings, study_directory: Path) -> Source:
    """Open the FHIR export at `path` with the settings `data`."""
    return open_export(FhirExport(path), data)


def open_export(export: FhirExport, data: DataSettings) -> Source:
    """Return the encounters and events of `export`, read with the settings `data`."""
    flow: list[FlowStep] = []
    selected = select_tables(data, (resource_type for _, resource_type in CONVERTERS))
    index = ResourceIndex(export, flow)
    delays = ResultDelays(data.result_delays)

    def open_events(modality: str, patients: pl.Series) -> Iterator[Table]:
        if resource_types := [
            resource_type
            for target, resource_type in CONVERTERS
            if target == modality and resource_type in selected
        ]:
            converter = ResourceConverter(index, delays, set(patients), modality)
            columns = COLUMNS[modality]
            rows = (
                row
                for entry in export.read_resources(resource_types)
                for row in converter.convert_resource(entry)
            )
            yield Table(
                f"{export.path} ({modality})",
                columns,
                lambda _: batch_rows(enumerate(rows), columns),
            )
            flow.extend(converter.list_flow_steps())

    encounters = open_records(
        index.build_encounter_rows(get_replaced_columns(data)), f"{export.path} (encounters)"
    )
    return Source(encounters, open_events, {"id": "id", "patient": "patient"}, flow)
