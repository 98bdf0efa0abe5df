"""`chartfuse demo`: synthetic pneumonia admissions, whose every modality predicts the outcome."""

import re
import shutil
from datetime import datetime, timedelta
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from PIL import Image, ImageFilter

from chartfuse.runtime.storage import write_atomically
from chartfuse.study.overwrite_check import check_unused

DEFAULT_ENCOUNTER_COUNT = 100
_SIGNS = {
    # A sign of severe illness, and its negation. Brackets mark an entity and its type.
    "Drowsy, with new [confusion|sign].": "Alert, with no [confusion|sign|not].",
    "Severe [breathlessness|sign] at rest.": "No [breathlessness|sign|not] at rest.",
    "[Oxygen|treatment] was started by mask.": "No [oxygen|treatment|not] was needed.",
}
_OPENINGS = (
    "Admitted with [cough|sign] and [fever|sign].",
    "Three days of [fever|sign] and [chest|anatomy] pain.",
    "Sent in with suspected [pneumonia|disease].",
)
_HISTORIES = ("Known [diabetes|disease].", "Known [hypertension|disease].", "Lives at home.")
_TESTS = {
    # Unit, normal range, baseline value, and the factor for one unit of severity.
    "Lactate": ("mmol/L", 0.5, 2.0, 1.7, 1.5),
    "Creatinine": ("mg/dL", 0.6, 1.2, 1.0, 1.3),
    "Sodium": ("mmol/L", 135, 145, 139, 1.0),
}
_ENTITY_MARKUP = re.compile(r"\[([^|\]]+)\|(\w+)(\|not)?\]")
_LAB_RATE, _IMAGE_RATE = 0.6, 0.33
_SEVERITY_NOISE = (1.0, 0.9, 1.4, 1.0)
_IMAGE_SIZE = 256


def write_demo(directory: Path, encounter_count: int = DEFAULT_ENCOUNTER_COUNT) -> Path:
    """Write a study of `encounter_count` encounters into `directory`, and return its study file.

    `directory` must be new, empty or an earlier demo's, whose existing files are not overwritten.
    """
    study = (files(__package__) / "demo.toml").read_text("utf-8").encode()
    path = directory / "study.toml"
    if not (path.is_file() and path.read_bytes() == study):
        check_unused(directory)
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as temporary_directory:
        source = Path(temporary_directory)
        _write_cohort(source, encounter_count)
        (source / path.name).write_bytes(study)
        # The study file is first, so that an interrupted demo is recognised and completed.
        for file in [source / path.name, *source.rglob("*.*")]:
            if not (target := directory / file.relative_to(source)).exists():
                with write_atomically(target, private=False) as temporary_path:
                    shutil.copyfile(file, temporary_path)
    return path


def _write_cohort(directory: Path, encounter_count: int) -> None:
    """Write `encounter_count` encounters into `directory`.

    The files are encounters.csv, notes.csv, labs.csv, images.csv, images/ and annotations/.
    """
    rng, follow_up_rng = np.random.default_rng(0), np.random.default_rng(1)
    tables: dict[str, list[dict[str, object]]] = {
        "encounters": [],
        "notes": [],
        "labs": [],
        "images": [],
    }
    for name in ("images", "annotations"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index in range(encounter_count):
        visit, is_severe = f"V{index + 1:03}", index % 5 < 2
        admitted = datetime(2024, 1, 1, 8) + timedelta(days=3 * index)
        event_keys = {"visit": visit, "time": admitted + timedelta(hours=2)}
        # Each modality has independent noise, so combining them improves the prediction.
        age_severity, note_severity, lab_severity, image_severity = rng.normal(
            1.0 if is_severe else -0.6, _SEVERITY_NOISE
        )
        tables["encounters"].append(
            {
                "visit": visit,
                "patient": f"P{index - (index % 10 == 9):03}",
                "admitted": admitted,
                "age": int(np.clip(66 + 4 * age_severity + rng.normal(0, 9), 20, 98)),
                "sex": rng.choice(["female", "male"]).item(),
                "intensive_care": int(is_severe),
                **_make_follow_up(is_severe, age_severity, follow_up_rng),
            }
        )
        note = f"{_make_note(note_severity, rng)} Bed {index + 1}."
        text = _write_annotations(note, directory / "annotations" / visit)
        tables["notes"].append(event_keys | {"note_id": visit, "text": text})
        if rng.random() < _LAB_RATE:
            tables["labs"] += [
                event_keys | result for result in _make_lab_results(lab_severity, rng)
            ]
        if rng.random() < _IMAGE_RATE:
            _make_radiograph(image_severity + is_severe, rng).save(
                directory / "images" / f"{visit}.png"
            )
            tables["images"].append(event_keys | {"path": f"images/{visit}.png"})
    for name, rows in tables.items():
        pl.DataFrame(rows).write_csv(directory / f"{name}.csv", datetime_format="%F %R")


def _make_follow_up(
    is_severe: bool, age_severity: float, rng: np.random.Generator
) -> dict[str, object]:
    """Return a length of stay, and the days to a relapse, a death or the end of follow-up."""
    days = {
        "relapse": rng.exponential(45 if is_severe else 500),
        "death": rng.exponential(400 * np.exp(-0.6 * age_severity)),
        "censored": rng.uniform(60, 365),
    }
    status = min(days, key=days.__getitem__)
    return {
        "days_in_hospital": round(1 + rng.lognormal(2.2 if is_severe else 1.0, 0.35), 1),
        "days_followed": int(days[status]) + 1,
        "outcome": status,
    }


def _make_note(severity: float, rng: np.random.Generator) -> str:
    signs = [
        present if rng.normal(severity, 0.6) > 0.3 else negated
        for present, negated in _SIGNS.items()
    ]
    return " ".join([rng.choice(_OPENINGS), *rng.permutation(signs), rng.choice(_HISTORIES)])


def _write_annotations(marked_text: str, stem: Path) -> str:
    """Write a note and its entities as BRAT files, and return the plain note."""
    lines = []
    for number, match in enumerate(_ENTITY_MARKUP.finditer(marked_text), 1):
        start = len(_ENTITY_MARKUP.sub(r"\1", marked_text[: match.start()]))
        lines.append(f"T{number}\t{match[2]} {start} {start + len(match[1])}\t{match[1]}\n")
        if match[3]:
            lines.append(f"A{number}\tNegated T{number}\n")
    text = _ENTITY_MARKUP.sub(r"\1", marked_text)
    stem.with_suffix(".txt").write_text(text, encoding="utf-8")
    stem.with_suffix(".ann").write_text("".join(lines), encoding="utf-8")
    return text


def _make_lab_results(severity: float, rng: np.random.Generator) -> list[dict[str, object]]:
    return [
        {
            "name": name,
            "value": round(baseline * factor**severity * rng.lognormal(0, 0.02), 1),
            "unit": unit,
            "low": float(low),
            "high": float(high),
        }
        for name, (unit, low, high, baseline, factor) in _TESTS.items()
    ]


def _make_radiograph(severity: float, rng: np.random.Generator) -> Image.Image:
    """Draw two dark lungs behind ribs, with more opacities for a higher `severity`."""
    y, x = np.mgrid[-1 : 1 : _IMAGE_SIZE * 1j, -1 : 1 : _IMAGE_SIZE * 1j]
    lungs = ((np.abs(x) - 0.42) / 0.3) ** 2 + (y / 0.7) ** 2 < 1
    heart = ((x - 0.12) / 0.3) ** 2 + ((y - 0.35) / 0.3) ** 2 < 1
    intensity = np.where(
        lungs & ~heart, 0.18 + 0.05 * np.sin(22 * (y - 0.5 * x**2)), 0.75 - 0.5 * x**4
    )
    for _ in range(round(np.clip(2 + 3 * severity, 0, 12))):
        centre_x, centre_y = rng.choice([-1, 1]) * rng.uniform(0.25, 0.6), rng.uniform(-0.4, 0.5)
        intensity += 0.35 * lungs * np.exp(-((x - centre_x) ** 2 + (y - centre_y) ** 2) / 0.03)
    grey = np.clip(intensity + rng.normal(0, 0.03, intensity.shape), 0, 1) * 255
    return Image.fromarray(grey.astype(np.uint8)).filter(ImageFilter.GaussianBlur(1.5))
