"""The files in tests/stored must open in every later release."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import chartfuse as cf
from chartfuse.runtime.cache import Cache
from chartfuse.runtime.timings import Timings

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize(
    ("model_path", "risks_path", "format_version"),
    [
        ("auto", "risks.csv", 1),
        ("v2/auto", "v2/auto.csv", 2),
        ("v2/fusion-late-stacking", "v2/fusion-late-stacking.csv", 2),
        ("v2/structured-boosted", "v2/structured-boosted.csv", 2),
    ],
)
def test_a_stored_model_gives_its_stored_risks_also_when_saved_again(
    tmp_path, model_path, risks_path, format_version
):
    description = json.loads((STORED / model_path / "model.json").read_text())
    assert description["format_version"] == format_version
    expected = pl.read_csv(STORED / risks_path, infer_schema=False)
    expected = expected.cast({"probability": pl.Float64})
    cf.load(STORED / model_path).save(tmp_path / "again")
    for model in (STORED / model_path, tmp_path / "again"):
        assert_frame_equal(cf.predict(model, STORED / "new.csv"), expected, abs_tol=1e-6)


def test_a_moma_model_of_the_release_before_moma_paper_gives_its_stored_risks(tmp_path):
    expected = pl.read_csv(STORED / "v2/moma.csv")["probability"].to_list()
    cf.load(STORED / "v2/moma").save(tmp_path / "again")
    for model in (STORED / "v2/moma", tmp_path / "again"):
        risks = cf.predict(model, STORED / "new.csv", cache=tmp_path / "cache")["probability"]
        assert risks.to_list() == pytest.approx(expected, abs=1e-4)


def test_a_model_of_a_later_version_is_refused(tmp_path):
    file = shutil.copytree(STORED / "auto", tmp_path / "later") / "model.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 999}))
    with pytest.raises(cf.InputError, match="Upgrade Chartfuse"):
        cf.load(file.parent)


def test_a_cache_of_version_1_is_read(tmp_path):
    cache = Cache(shutil.copytree(STORED / "cache", tmp_path / "cache"), Timings())

    def fail_to_compute(indices):
        pytest.fail("A stored value was computed again.")

    assert cache.get_or_compute("aggregator", ["summary"], fail_to_compute) == [["Stable.", 12, 3]]
    (vector,) = cache.get_or_compute("text encoder", ["vector"], fail_to_compute)
    assert vector.tolist() == [0, 1, 2, 3]
