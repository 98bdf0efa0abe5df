import re

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import chartfuse as cf
from chartfuse.methods.registry import get_method, list_methods
from tests.methods.planted import SECRET, make_signal_table, write_cohort

TABLE = make_signal_table(48)
IS_TEST = pl.col("split") == "test"
LABELS = ["in_notes", "in_variables"]
FAST_SETTINGS = {"epochs": 2}


def get_risks(results):
    columns = results.predictions.select("id", "label", "class", "probability", "predicted")
    return columns.sort("id", "label", "class")


def assert_probabilities(table, row_count, class_count):
    assert table.shape == (row_count, class_count)
    assert ((table >= 0) & (table <= 1)).all()
    np.testing.assert_allclose(table.sum(axis=1), 1)


@pytest.fixture(scope="module")
def studies(write_study):
    """The second label is unknown for some training rows."""
    unknown = pl.int_range(pl.len()) % 7 == 3
    table = TABLE.with_columns(pl.when(~unknown | IS_TEST).then("in_variables"))
    is_perturbed = IS_TEST & (pl.int_range(pl.len()) % 2 == 0)
    changed = table.with_columns(
        in_notes=pl.when(IS_TEST).then(1 - pl.col("in_notes")).otherwise("in_notes"),
        in_variables=pl.when(IS_TEST)
        .then((pl.col("in_variables") + 1) % 3)
        .otherwise("in_variables"),
        age=pl.when(is_perturbed).then(104).otherwise("age"),
        lactate=pl.when(is_perturbed).then(25).otherwise("lactate"),
        note=pl.when(is_perturbed)
        .then(pl.col("note") + " fever fever given aspirin")
        .otherwise("note"),
    )
    tables = {"original": table, "shuffled": table.sample(fraction=1, shuffle=True, seed=0)}
    return {name: write_study(variant) for name, variant in (tables | {"changed": changed}).items()}


@pytest.fixture(scope="module")
def baseline_results(spec, run_method, studies):
    return run_method(spec, studies["original"], LABELS, **FAST_SETTINGS)


@pytest.fixture(scope="module")
def model_directory(spec, baseline_results, tmp_path_factory):
    return (baseline_results.out / "models" / spec.name).rename(
        tmp_path_factory.mktemp("moved") / "model"
    )


@pytest.fixture(scope="module")
def model(model_directory):
    """The model, loaded from another directory with an empty cache."""
    return cf.load(model_directory)


@pytest.fixture(scope="module")
def held_out_cohort(tmp_path_factory):
    return write_cohort(TABLE.filter(IS_TEST), tmp_path_factory.mktemp("tested"))


@pytest.mark.parametrize("name", [*{x.learner: x.name for x in list_methods().values()}.values()])
def test_each_learner_gives_probabilities_for_a_single_multiclass_label(name, run_method, studies):
    spec = get_method(name)
    risks = get_risks(run_method(spec, studies["original"], ["in_variables"], epochs=1))
    assert_probabilities(risks["probability"].to_numpy().reshape(-1, 3), 16, 3)


def test_the_same_seed_gives_the_same_result_in_any_row_order(
    spec, run_method, studies, baseline_results
):
    shuffled_results = run_method(spec, studies["shuffled"], LABELS, **FAST_SETTINGS)
    assert_frame_equal(get_risks(shuffled_results), get_risks(baseline_results), abs_tol=1e-6)


def test_held_out_labels_and_inputs_change_no_other_prediction(
    spec, run_method, studies, baseline_results
):
    """Detects an epoch chosen on the test rows, and scaling or imputing before the split."""
    changed = run_method(spec, studies["changed"], LABELS, **FAST_SETTINGS)
    assert (changed.predictions["truth"] != baseline_results.predictions["truth"]).all()
    is_unperturbed = pl.col("id").is_in(TABLE["visit"][1::2].to_list())
    assert_frame_equal(
        *(get_risks(results).filter(is_unperturbed) for results in (changed, baseline_results)),
        abs_tol=1e-5,
    )


def test_a_saved_model_gives_the_risks_that_were_tested(baseline_results, model, held_out_cohort):
    for label, table in model.predict_proba(held_out_cohort).items():
        expected = get_risks(baseline_results).filter(label=label)["probability"].to_numpy()
        np.testing.assert_allclose(table.ravel(), expected, atol=1e-4)


def test_a_risk_does_not_depend_on_the_other_rows_of_the_batch(model, held_out_cohort):
    batch_risks = model.predict_proba(held_out_cohort)
    for rows in ([5], [9, 2, 5]):
        for label, table in model.predict_proba(held_out_cohort.take(rows)).items():
            np.testing.assert_allclose(table, batch_risks[label][rows], atol=1e-4)


def test_missing_modalities_and_unseen_values_are_scored(model, tmp_path):
    rows = TABLE.head(8).to_dicts()
    inputs = ["note", "mention", "lactate", "code", "xray", "age", "ward"]
    for row, column in zip(rows, inputs[:5], strict=False):
        row[column] = None
    rows[5] |= dict.fromkeys(inputs)
    rows[6] |= {"ward": "never seen", "code": "Z99", "note": "é ü 心", "mention": "心", "age": 104}
    cohort = write_cohort(pl.DataFrame(rows), tmp_path)
    batch_risks = model.predict_proba(cohort)
    for label, classes in model.classes.items():
        assert_probabilities(batch_risks[label], 8, len(classes))
    for label, single_risks in model.predict_proba(cohort.take([5])).items():
        np.testing.assert_allclose(single_risks, batch_risks[label][[5]], atol=1e-4)


def test_a_saved_model_holds_no_patient_text(model_directory):
    content = b"".join(path.read_bytes() for path in model_directory.iterdir())
    assert not re.search(rf"{SECRET}|cough|v00\d\d".encode(), content)


def test_a_cohort_without_a_required_modality_raises_an_error_that_names_it(spec, held_out_cohort):
    with pytest.raises(cf.InputError, match=f"{spec.name} needs .*{spec.needs[0][0]}"):
        cf.method(spec.name, preset="tiny").fit(
            held_out_cohort.only([]), cf.Task(labels=["in_notes"])
        )
