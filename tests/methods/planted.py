"""A synthetic study with one label for each modality, and two that depend on an interaction."""

import numpy as np
import polars as pl
from PIL import Image

from chartfuse import Cohort

MODALITIES = ("notes", "entities", "variables", "measurements", "codes", "images")
LABELS = tuple(f"in_{modality}" for modality in MODALITIES)
"""`in_variables` has three classes; the others have two."""
SECRET = "zyxwvut"
"""A word, and a category, that only the first patient has."""
_DATA = {
    "encounters": "encounters.csv",
    "id": "visit",
    "patient": "patient",
    "text": ["note"],
    "image": ["xray"],
    "features": ["age", "ward"],
    "measurements": "labs.csv",
    "codes": "codes.csv",
    "entities": "brat",
}


def make_signal_table(row_count, seed=0, noise=True):
    """Return the table that `write_study` takes. Its last third is the test set."""
    rng = np.random.default_rng(seed)
    table = pl.DataFrame(
        {name: rng.permutation(row_count) % (3 if name == "in_variables" else 2) for name in LABELS}
    ).with_row_index("row")

    def map_classes(label, *values):
        return pl.col(label).replace_strict(dict(enumerate(values)))

    filler = rng.choice(["stable", "calm", "alert", "tired"] if noise else ["calm"], row_count)
    is_first = (pl.col("row") == 0) & noise
    return table.select(
        *LABELS,
        notes_xor_variables=pl.col("in_notes") ^ (pl.col("in_variables") % 2),
        notes_xor_images=pl.col("in_notes") ^ pl.col("in_images"),
        visit=pl.format("v{}", pl.col("row").cast(pl.String).str.zfill(4)),
        patient=pl.format("p{}", pl.col("row") // 2),
        split=pl.when(pl.col("row") // 2 < row_count // 3)
        .then(pl.lit("train"))
        .otherwise(pl.lit("test")),
        note=pl.format(
            "cough and rash with {} pain. {}{}",
            map_classes("in_notes", "mild", "severe"),
            pl.Series(filler),
            pl.when(is_first).then(pl.lit(f" {SECRET}")).otherwise(pl.lit("")),
        ),
        mention=map_classes("in_entities", "cough", "rash"),
        age=rng.integers(20, 90, row_count) if noise else 50,
        ward=pl.when(is_first)
        .then(pl.lit(SECRET))
        .otherwise(map_classes("in_variables", "a", "b", "c")),
        lactate=map_classes("in_measurements", 1.0, 4.0)
        + noise * rng.uniform(0, 1, row_count).round(1),
        code=map_classes("in_codes", "J18", "I50"),
        xray=map_classes("in_images", "dark.png", "light.png"),
    )


def write_study(table, directory):
    """Write the study's files. A null note, mention, lactate, code or xray omits the modality."""
    (directory / "brat").mkdir(parents=True)
    table.write_csv(directory / "encounters.csv")
    labs = table.select("visit", name=pl.lit("lactate"), value="lactate")
    labs.drop_nulls().write_csv(directory / "labs.csv")
    table.select("visit", "code").drop_nulls().write_csv(directory / "codes.csv")
    for visit, note, mention in table.select("visit", "note", "mention").drop_nulls().iter_rows():
        words = [word for word in (mention, SECRET) if word in note]
        spans = [
            f"Symptom {note.index(word)} {note.index(word) + len(word)}\t{word}" for word in words
        ]
        lines = [f"T{number}\t{span}\n" for number, span in enumerate(spans, start=1)]
        (directory / "brat" / f"{visit}.ann").write_text("".join(lines))
    for name, shade in (("dark.png", 40), ("light.png", 220)):
        Image.new("L", (32, 32), shade).save(directory / name)
    data = "".join(f"{key} = {value!r}\n" for key, value in _DATA.items())
    (directory / "study.toml").write_text(f"[data]\n{data}[validation]\nsplit_column = 'split'\n")
    return directory


def write_cohort(table, directory):
    write_study(table, directory)
    paths = {
        key: directory / _DATA[key] for key in ("encounters", "measurements", "codes", "entities")
    }
    return Cohort(**_DATA | paths)
