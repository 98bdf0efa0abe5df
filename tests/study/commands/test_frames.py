import polars as pl
import pytest

import chartfuse as cf
from tests.study.deployment import DATA_KEYS, make_labs, make_visits

VISITS = make_visits(60, seed=1).with_columns(
    pl.when(pl.int_range(pl.len()) != 1).then(pl.col("weight", "note")).name.keep()
)


def test_features_are_unscaled_and_null_where_missing():
    labs = make_labs(VISITS).filter(name="creatinine")
    earlier = labs[:10].with_columns(pl.col("time") - pl.duration(days=1), value=9.0)
    features = cf.featurize(VISITS, measurements=pl.concat([earlier, labs]), **DATA_KEYS)
    assert features["id"].equals(VISITS["visit"], check_dtypes=True)
    assert features["weight"].to_list() == VISITS["weight"].to_list()
    assert features["sex: male"].to_list() == (VISITS["sex"] == "male").to_list()
    assert features["creatinine: last"].to_list() == labs["value"].to_list()
    assert features["creatinine: count"].to_list() == [2] * 10 + [1] * 50


def test_new_data_gets_the_columns_of_a_model_and_no_rare_category():
    visits = VISITS.with_columns(sex=pl.Series(["female", "male"] * 27 + [*"uvwxyz"]))
    cohort = cf.Cohort(visits, **DATA_KEYS)
    model = cf.method("structured").fit(cohort, "died")
    features = cf.featurize(cohort)
    assert features.columns == ["id", "age", "sex: female", "sex: male", "weight"]
    assert cf.featurize(visits[:1], model).equals(features[:1])


def test_embeddings_have_a_row_for_each_encounter_and_nulls_without_a_note(tiny_encoder):
    overrides = {"models.encoder": tiny_encoder}
    vectors = cf.embed(VISITS[:4].to_pandas(), id="visit", text="note", overrides=overrides)
    assert vectors.columns[:3] == ["id", "notes_0", "notes_1"]
    assert vectors["notes_0"].is_null().to_list() == [False, True, False, False]
    alone = cf.embed(cf.Cohort(VISITS[2:3], id="visit", text="note"), overrides=overrides)
    assert alone.row(0) == pytest.approx(vectors.row(2), abs=1e-4)
    with pytest.raises(cf.InputError, match="no notes or images"):
        cf.embed(VISITS)
