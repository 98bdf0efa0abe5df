"""A study's tables as frames, so that the benchmarks of deployment can sample and change them."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import polars as pl

import chartfuse as cf


@dataclass(frozen=True)
class StudyFrames:
    """The `encounters` and any `measurements` of a study, with its other `tables`."""

    tables: dict[str, Any]
    encounters: pl.DataFrame
    measurements: pl.DataFrame | None

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the study in `directory`. Measurements must be in a Parquet file."""
        tables = tomllib.loads((directory / "study.toml").read_text("utf-8"))
        data = tables["data"]
        encounters = pl.read_csv(directory / data["encounters"], infer_schema_length=None)
        path = data.get("measurements", {}).get("path")
        return cls(tables, encounters, pl.read_parquet(directory / path) if path else None)

    def select(self, encounters: pl.DataFrame) -> Self:
        """Return the study of only `encounters`."""
        key, measurements = self.tables["data"]["id"], self.measurements
        if measurements is not None:
            measurements = measurements.filter(pl.col(key).is_in(encounters[key].implode()))
        return replace(self, encounters=encounters, measurements=measurements)

    def split(self, count: int, seed: int) -> tuple[Self, Self]:
        """Return `count` encounters that are drawn by `seed`, and the others."""
        shuffled = self.encounters.sample(fraction=1, shuffle=True, seed=seed)
        return self.select(shuffled[:count]), self.select(shuffled[count:])

    @property
    def study(self) -> dict[str, Any]:
        """The study as a dictionary with frames, without its split and comparators."""
        data = self.tables["data"] | {"encounters": self.encounters}
        if self.measurements is not None:
            data["measurements"] = data["measurements"] | {"path": None, "frame": self.measurements}
        task = {key: value for key, value in self.tables["task"].items() if key != "scores"}
        return {"data": data, "task": task}

    def fit_model(self) -> cf.Model:
        """Fit `auto` at low effort if the study has text, and else `structured`."""
        study = self.study
        has_text = "text" in study["data"]
        model = cf.method("auto", effort="low") if has_text else cf.method("structured")
        return model.fit(cf.Cohort(**study["data"]), study["task"])
