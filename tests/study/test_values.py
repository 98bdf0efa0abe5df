"""Inconsistent spellings and units through training and scoring."""

import numpy as np
import polars as pl
import pytest

import chartfuse as cf

ROW_COUNT = 120
TASK = cf.Task(labels=["died"])


def make_tables():
    rng = np.random.default_rng(0)
    died = np.arange(ROW_COUNT) % 2
    encounters = pl.DataFrame(
        {
            "id": range(ROW_COUNT),
            "sex": np.where(rng.random(ROW_COUNT) < 0.3 + 0.4 * died, "male", "female"),
            "temp": rng.normal(37 + died / 2, 0.5).round(1),
            "bp": [
                f"{120 + index % 7}/{value:.0f}"
                for index, value in enumerate(rng.normal(80 - 10 * died, 8))
            ],
            "died": died,
        }
    )
    labs = encounters.select(
        "id",
        name=pl.lit("Lactate"),
        value=rng.lognormal(died / 2, 0.4).round(1),
        unit=pl.lit("mmol/L"),
    )
    codes = encounters.select(
        "id",
        code=pl.Series(np.where(rng.random(ROW_COUNT) < 0.3 + 0.4 * died, "I50.9", "J18.9")),
        kind=pl.lit("icd10"),
    )
    return encounters, labs, codes


def make_cohort(encounters, labs, codes):
    return cf.Cohort(
        encounters, id="id", features=["sex", "temp", "bp"], measurements=labs, codes=codes
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("values") / "model"
    cf.method("structured").fit(make_cohort(*make_tables()), TASK).save(directory)
    return cf.load(directory)


def get_risks(model, *tables):
    return model.predict_proba(make_cohort(*tables))["died"][:, 1]


def respell_every_third_row(encounters, labs, codes):
    def respell_columns(table, **columns):
        is_changed = pl.col("id") % 3 == 0
        return table.with_columns(
            pl.when(is_changed).then(cell).otherwise(pl.col(name).cast(pl.String)).alias(name)
            for name, cell in columns.items()
        )

    fahrenheit = pl.format("{} F", (pl.col("temp") * 1.8 + 32).round(2))
    return (
        respell_columns(
            encounters, sex=pl.col("sex").str.head(1).str.to_uppercase(), temp=fahrenheit
        ),
        respell_columns(
            labs,
            name=pl.lit("LACTATE"),
            value=pl.format("{} mg/dL H", (pl.col("value") * 9.008).round(5)),
        ),
        respell_columns(
            codes, code=pl.col("code").str.replace(".", "", literal=True), kind=pl.lit(None)
        ),
    )


def test_spellings_and_units_change_no_risk_in_scoring_or_in_training(model):
    tables = make_tables()
    expected, respelled = get_risks(model, *tables), respell_every_third_row(*tables)
    assert get_risks(model, *respelled) == pytest.approx(expected, abs=1e-6)
    retrained = cf.method("structured").fit(make_cohort(*respelled), TASK)
    assert get_risks(retrained, *tables) == pytest.approx(expected, abs=1e-6)


def test_the_second_number_of_a_variable_moves_the_risk(model):
    encounters, labs, codes = make_tables()
    low, high = (
        get_risks(model, encounters.with_columns(bp=pl.lit(bp)), labs, codes)
        for bp in ("120/60", "120/90")
    )
    assert (low > high).all()


def test_only_the_chart_in_an_unstated_unit_has_no_risk(model):
    encounters, labs, codes = make_tables()
    expected = get_risks(model, encounters, labs, codes)
    encounters[0, "temp"], expected[0] = 98.6, np.nan
    np.testing.assert_allclose(get_risks(model, encounters, labs, codes), expected)


def test_an_empty_column_is_refused_with_its_training_range(model):
    encounters, labs, codes = make_tables()
    with pytest.raises(cf.InputError, match=r"'temp' has no value.* range 3\d to 3\d"):
        get_risks(model, encounters.with_columns(temp=None), labs, codes)
