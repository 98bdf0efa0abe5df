import numpy as np
import polars as pl
from PIL import Image

import chartfuse as cf
from chartfuse.methods.display_reference import build_display_reference
from chartfuse.readers.images.statistics import is_unusual_image

VISITS = [f"V{index}" for index in range(30)]
ENCOUNTERS = pl.DataFrame({"visit": VISITS, "blood": ["AB+"] * 15 + ["ab+"] * 5 + ["Bombay"] * 10})


def make_scan(seed, brightness):
    pixels = np.random.default_rng(seed).normal(brightness, 15, (128, 128))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")


def test_only_spellings_and_descriptions_that_eleven_patients_share_are_kept():
    descriptions = ["Heart failure"] * 20 + ["Seen by the cardiologist"] * 10
    codes = pl.DataFrame(
        {"visit": VISITS, "code": ["I50"] * 20 + ["Z00"] * 10, "description": descriptions}
    )
    reference = build_display_reference(
        cf.Cohort(ENCOUNTERS, id="visit", features=["blood"], codes=codes)
    )
    assert reference["spellings"] == {"blood": {"ab+": "AB+"}}
    assert list(reference["code_descriptions"].values()) == ["Heart failure"]


def test_an_image_is_unusual_if_it_is_unlike_every_frequent_kind(tmp_path):
    kinds = {"dark": 40, "bright": 210}
    rows = []
    for index, visit in enumerate(VISITS):
        kind = list(kinds)[index % 2]
        make_scan(index, kinds[kind]).save(path := tmp_path / f"{visit}.png")
        rows.append({"visit": visit, "path": str(path), "kind": kind})
    cohort = cf.Cohort(ENCOUNTERS, id="visit", images=pl.DataFrame(rows))
    ranges = build_display_reference(cohort)["image_ranges"]
    images = [*(make_scan(99, x) for x in (40, 210, 125)), Image.new("RGB", (64, 64), (40,) * 3)]
    assert [is_unusual_image(image, ranges) for image in images] == [False, False, True, True]
    assert build_display_reference(cohort.take(np.arange(10)))["image_ranges"] == []
