"""Each study in examples/ runs as it is, on synthetic files of its layout and with small models."""

import shutil
from pathlib import Path

import meds
import polars as pl
import pyarrow.parquet as pq
import pytest
from meds_evaluation.evaluate import evaluate_binary_classification
from meds_evaluation.schema import PredictionSchema

import chartfuse as cf
from chartfuse.cli import main
from tests.readers import layouts

EXAMPLES = Path(__file__).parents[2] / "examples"
HOSPITAL = layouts.make_hospital(60)


def run_example(name, directory, **overrides):
    study = shutil.copy(EXAMPLES / name / "study.toml", directory)
    results = cf.run(study, directory / "results", overrides=overrides)
    assert not results.failures
    return results


def get_auroc(results, method):
    return results.metrics.filter(method=method, metric="auroc")["value"].item()


def test_moma_on_mimic(tmp_path, tiny_llm, tiny_vision):
    layouts.write_mimic(layouts.make_hospital(30), tmp_path)
    models = {"llm": tiny_llm, "vision": tiny_vision, "engine": "transformers"}
    results = run_example("moma-mimic", tmp_path, models=models, **{"agents.max_tokens": 4})
    assert results.predictions.filter(method="moma")["id"].n_unique() == 12
    chats = (tmp_path / "results/summaries.jsonl").read_text()
    assert '"images"' in chats and "In shock." in chats and "Expired" not in chats


def test_heart_failure(tmp_path, tiny_encoder):
    stays, notes = [], []
    (tmp_path / "annotations").mkdir()
    for number, stay in enumerate(HOSPITAL.stays):
        death = f"{stay.end + 20 * layouts.DAY:%d/%m/%Y}" if stay.death else None
        values = (80, "F", 25 if death else 50, 900, "1,2", 138, 120, "oui")
        stays.append((stay.id, stay.patient, f"{stay.end:%d/%m/%Y}", death, *values))
        notes.append((stay.id, f"cr{number}", f"{stay.end:%d/%m/%Y}", "Dyspnée au repos."))
        (tmp_path / f"annotations/cr{number}.ann").write_text("T1\tSigne 0 7\tDyspnée\n", "utf-8")
    columns = "sejour ipp sortie date_deces age sexe fevg nt_probnp creatinine sodium pas diabete"
    layouts.write_table(tmp_path / "sejours.csv", columns, stays)
    layouts.write_table(
        tmp_path / "comptes_rendus.csv", "sejour document date_signature texte", notes
    )
    results = run_example(
        "heart-failure", tmp_path, **{"models.encoder": str(tiny_encoder), "validation.folds": 2}
    )
    assert get_auroc(results, "structured") > 0.9


@pytest.mark.parametrize(
    ("name", "write"),
    [("omop-readmission", layouts.write_omop), ("fhir-mortality", layouts.write_fhir)],
)
def test_omop_and_fhir(tmp_path, name, write):
    write(HOSPITAL, tmp_path)
    assert get_auroc(run_example(name, tmp_path), "structured") > 0.8


@pytest.mark.filterwarnings("ignore:The default value of `strategy`")  # in meds_evaluation
def test_the_meds_packages_accept_the_exported_predictions(tmp_path):
    layouts.write_meds(HOSPITAL, tmp_path)
    layouts.write_meds_labels(HOSPITAL, tmp_path)
    meds.DataSchema.align(pq.read_table(tmp_path / "meds/data/train/0.parquet"))
    results = run_example("meds-task", tmp_path)
    with pytest.raises(SystemExit) as exit_info:
        main(["export", str(tmp_path / "results"), str(tmp_path), "--out", str(tmp_path / "out")])
    assert not exit_info.value.code
    file = tmp_path / "out/structured/boolean_value.parquet"
    PredictionSchema.validate(pq.read_table(file))
    meds.LabelSchema.validate(
        pq.read_table(file, columns=["subject_id", "prediction_time", "boolean_value"])
    )
    labels = pl.read_parquet(tmp_path / "meds/labels/0.parquet")
    assert len(pl.read_parquet(file).join(labels, on=labels.columns)) == 15
    scores = evaluate_binary_classification(pl.read_parquet(file))["samples_equally_weighted"]
    assert scores["roc_auc_score"] == pytest.approx(get_auroc(results, "structured"))
