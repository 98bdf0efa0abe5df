import gc
import json
import logging
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import polars as pl
import pytest

import chartfuse as cf
from chartfuse.cohort import Cohort
from chartfuse.engines.openai.endpoint import ServerError
from chartfuse.methods.pipeline import FittedPipeline
from chartfuse.readers.requests.chart import ChartReader
from chartfuse.readers.requests.schemas import ChartRequest
from chartfuse.server.scoring import BatchScorer, ScoringRequest
from chartfuse.study.commands.demo import write_demo
from chartfuse.study.study_file import Study
from tests.server.charts import CHART_COUNT, get_risk, make_chart, wait_until
from tests.sources import ROOT

MARKER, DAY = "zebrafinch", "2024-03-09"


@pytest.fixture(scope="module")
def service(trained_study, start_server):
    return start_server(trained_study[1]("auto"))


def predict_risks(model, study):
    return dict(
        cf.predict(model, study).filter(**{"class": "1"}).select("id", "probability").rows()
    )


def score_charts(scorer, charts):
    readers = [partial(scorer.reader.read, ChartRequest(**fields)) for fields in charts]
    return scorer.score_batch([ScoringRequest(read_chart) for read_chart in readers])


def test_concurrent_requests_are_batched_and_get_the_risks_of_predict(trained_study, service):
    study, get_saved_model = trained_study
    expected = predict_risks(get_saved_model("auto"), study)
    with ThreadPoolExecutor(16) as clients:
        responses = list(
            clients.map(
                lambda index: service.post("/predict", json=make_chart(index)), range(CHART_COUNT)
            )
        )
    assert {response.json()["id"]: get_risk(response) for response in responses} == pytest.approx(
        expected, abs=1e-6
    )
    assert len({round(value, 6) for value in expected.values()}) > CHART_COUNT / 2
    metrics = dict(line.rsplit(" ", 1) for line in service.get("/metrics").text.splitlines())
    assert float(metrics["chartfuse_batch_size_count"]) < float(metrics["chartfuse_batch_size_sum"])
    assert float(metrics['chartfuse_requests_total{route="/predict",status="200"}']) == CHART_COUNT


def test_moma_gives_the_risk_of_predict_and_its_summaries(trained_study, start_server):
    study, get_saved_model = trained_study
    expected, service = (
        predict_risks(get_saved_model("moma"), study),
        start_server(get_saved_model("moma")),
    )
    for index in (1, 2):
        response = service.post("/predict", json=make_chart(index))
        assert get_risk(response) == pytest.approx(expected[f"V{index}"], abs=1e-4)
    response = service.post("/predict?evidence=true", json=make_chart(1))
    assert get_risk(response) == pytest.approx(expected["V1"], abs=1e-4)
    evidence = response.json()["evidence"]
    assert {"aggregator", "measurements"} <= evidence["summaries"].keys()
    assert len(evidence["images"]) == 1


def test_evidence_is_optional_and_matches_explain(trained_study, service):
    study, get_saved_model = trained_study
    assert service.post("/predict", json=make_chart(1)).json()["evidence"] is None
    (explained_risk,) = cf.explain(get_saved_model("auto"), study, "V1").risks
    label_evidence = service.post("/predict?evidence=true", json=make_chart(1)).json()["evidence"][
        "labels"
    ]
    assert label_evidence["died"]["without"] == pytest.approx(
        dict(explained_risk.without), abs=1e-6
    )
    effects = {
        effect["name"]: effect["log_odds"] for effect in label_evidence["died"]["drivers"]["Text"]
    }
    assert effects == pytest.approx(dict(explained_risk.drivers[1].largest_effects), abs=1e-5)
    assert "dyspnea" in effects or "tired" in effects


def test_the_version_follows_the_saved_files_and_the_inputs_are_listed(
    trained_study, service, start_server
):
    description = service.get("/model").json()
    assert (
        service.post("/predict", json=make_chart(1)).json()["model"]["version"]
        == description["version"]
    )
    assert (
        start_server(trained_study[1]("structured")).get("/model").json()["version"]
        != description["version"]
    )
    assert description["inputs"]["variables"]["sex"] == {
        "kind": "category",
        "values": ["female", "male"],
    }
    assert description["inputs"]["measurements"] == {"sodium": ["mmol/l"], "troponin": [""]}


def test_unused_inputs_are_reported_as_warnings(service):
    chart = make_chart(2) | {"variables": {"Age": 999, "sex": "emale"}}
    chart["measurements"].append({"name": "sodum", "value": 1, "time": DAY})
    warnings = " | ".join(service.post("/predict", json=chart).json()["warnings"])
    for part in (
        "notes: 1 left out: became known after the prediction time",
        "measurements: 1 left out: older than the lookback",
        "'age' hold a code for a missing value",
        "Did you mean 'female'?",
        "Did you mean 'sodium'?",
    ):
        assert part in warnings


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"variables": {"agee": 70}}, "Did you mean 'age'?"),
        ({"note": "text"}, "Did you mean 'notes'?"),
        ({"time": None}, "give the prediction time"),
        ({"time": "2024-02-30"}, "time: day"),
        ({"time": "2024-03-10T12:00:00Z"}, "zone"),
        ({"measurements": [{"name": "sodium", "value": 1, "unit": "g", "time": DAY}]}, "mmol/L"),
        ({"images": [{"path": "1.png"}]}, "unknown key 'path'"),
        ({"images": [{"data": "http://127.0.0.1/1.png"}]}, "No path or URL is read"),
        (
            {"images": [{"data": "bm90IGFuIGltYWdl"}]},
            "images.0: This file is damaged, or is not an image",
        ),
        ({"notes": [{"text": "word " * 400_001}]}, "the limit is 2,000,000"),
        ({"extras": {"ecg": []}}, "the model reads no 'ecg'"),
    ],
)
def test_an_invalid_chart_is_rejected_with_its_cause(service, change, cause):
    response = service.post("/predict", json=make_chart(2) | change)
    assert response.status_code == 422
    assert cause in response.json()["detail"]
    assert len(response.text) < 1000


def test_a_batch_with_invalid_charts_gives_the_same_results_as_single_requests(
    trained_study, monkeypatch, caplog
):
    scorer = BatchScorer(cf.load(trained_study[1]("auto")))
    learner_class = type(scorer.model.fitted.pipeline.learner)
    prepare = learner_class.prepare

    def raise_key_error(learner, cohort, *arguments):  # No real chart is known to do this.
        if cohort.notes["text"].str.contains("breaks").any():
            raise KeyError(cohort.notes["text"].to_list())
        return prepare(learner, cohort, *arguments)

    monkeypatch.setattr(learner_class, "prepare", raise_key_error)
    charts = [make_chart(index) for index in range(12)]
    charts[3]["measurements"] = [{"name": "sodium", "value": 3, "unit": MARKER, "time": DAY}]
    charts[6]["images"] = [{"data": "AAAA"}]
    charts[10]["notes"] = [{"text": f"{MARKER} breaks"}]
    with caplog.at_level(logging.DEBUG, "chartfuse"):
        batched = score_charts(scorer, charts)
    unbatched = [score_charts(scorer, [fields])[0] for fields in charts]
    assert [index for index, result in enumerate(batched) if result.error] == [3, 6, 10]
    for result, expected in zip(batched, unbatched, strict=True):
        assert (str(result.error), result.warnings) == (str(expected.error), expected.warnings)
        if not result.error:
            assert result.predictions[0] == pytest.approx(expected.predictions[0], abs=1e-6)
    assert MARKER not in caplog.text + str(batched[10].error)


@pytest.mark.parametrize("name", ["auto", "moma"])
def test_no_chart_is_left_on_disk_in_memory_or_in_the_metrics(
    trained_study, start_server, name, tmp_path, monkeypatch, caplog
):
    service = start_server(trained_study[1](name))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    marked_chart = make_chart(1) | {"id": MARKER, "notes": [{"text": f"{MARKER} seen."}]}
    with caplog.at_level(logging.DEBUG, "chartfuse"):
        assert service.post("/predict?evidence=1", json=marked_chart).status_code == 200
        assert service.post("/predict", json=marked_chart | {MARKER: 1}).status_code == 422
        assert service.get(f"/{MARKER}").status_code == 404
    assert MARKER not in service.get("/metrics").text + caplog.text
    assert list(tmp_path.iterdir()) == []
    gc.collect()
    retained = [
        item for item in gc.get_objects() if type(item) is ChartRequest and item.id == MARKER
    ]
    retained += [
        item
        for item in gc.get_objects()
        if issubclass(type(item), Cohort) and MARKER in item.encounters["id"]
    ]
    assert retained == []


def test_annotations_are_read_from_their_note(tmp_path, start_server, tiny_encoder):
    parsed_study = Study.read(write_demo(tmp_path))
    cohort = parsed_study.read_cohort().only(["notes"])
    model = cf.method("text-entities-average", encoder=str(tiny_encoder), precision="fp32")
    model.fit(cohort, parsed_study.task).save(tmp_path / "model")
    first, service = cohort.take([0]), start_server(tmp_path / "model")
    notes = [
        {"text": text, "entities": first.entities.filter(note_id=name).drop("note_id").to_dicts()}
        for name, text in first.notes.select("note_id", "text").rows()
    ]

    def post_notes(notes):
        return service.post("/predict", json={"notes": notes})

    def get_probability(notes):
        return [*post_notes(notes).json()["risks"]["intensive_care"]["probabilities"].values()][1]

    expected = model.predict_proba(first)["intensive_care"][0, 1]
    assert get_probability(notes) == pytest.approx(expected, abs=1e-6)
    assert get_probability([note | {"entities": []} for note in notes]) != pytest.approx(expected)
    assert "annotat" in post_notes([{"text": notes[0]["text"]}]).json()["detail"]
    assert "offsets" in post_notes([notes[0] | {"text": " " + notes[0]["text"]}]).json()["detail"]


def test_the_manuals_chart_is_scored_by_the_demos_model_without_a_warning(tmp_path, start_server):
    parsed_study = Study.read(write_demo(tmp_path))
    cf.method("auto", effort="low", modalities=["notes", "variables", "measurements"]).fit(
        parsed_study.read_cohort(), parsed_study.task
    ).save(tmp_path / "model")
    (example,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    body = start_server(tmp_path / "model").post("/predict", json=json.loads(example)).json()
    assert (body["id"], body["warnings"]) == ("1042", [])
    assert sum(body["risks"]["intensive_care"]["probabilities"].values()) == pytest.approx(1)


def test_rows_of_a_plugin_modality_are_read_like_its_table(trained_study, tmp_path):
    model = cf.load(trained_study[1]("structured"))
    reader = ChartReader(model.input_schema, [*model.modalities, "ecg"])
    rows = [{"time": f"2024-03-{day}", "rate": "88,5", "rhythm": "sinus"} for day in ("09", "11")]
    visit = pl.DataFrame({"id": ["V1"], "seen": make_chart(1)["time"]})
    table = pl.DataFrame(rows).with_columns(id=pl.lit("V1"))
    expected = cf.Cohort(visit, id="id", time="seen", extras={"ecg": table}).extras["ecg"]
    cohort = reader.read(ChartRequest(**make_chart(1), extras={"ecg": rows}), tmp_path)
    assert cohort.extras["ecg"].to_dicts() == expected.to_dicts()
    assert expected["rate"].to_list() == [88.5]


def test_an_unexpected_error_is_logged_without_its_message(service, monkeypatch, capfd, caplog):
    def raise_key_error(case, warnings):
        raise KeyError(case.sources[0].text)

    monkeypatch.setattr("chartfuse.server.app.render_explanation", raise_key_error)
    monkeypatch.setattr(logging.getLogger("uvicorn"), "propagate", True)
    response = service.post("/explain", json={"notes": [{"text": MARKER}]})
    assert response.status_code == 500
    wait_until(lambda: "KeyError in raise_key_error" in caplog.text)
    assert MARKER not in response.text + caplog.text + capfd.readouterr().err


def test_an_unavailable_model_server_gives_503_and_is_not_retried_for_each_chart(
    trained_study, service, monkeypatch
):
    calls = []

    def raise_server_error(fitted, cohort):
        calls.append(len(cohort))
        raise ServerError("http://127.0.0.1:1/v1", "refused the connection.")

    scorer = BatchScorer(cf.load(trained_study[1]("structured")))
    monkeypatch.setattr(FittedPipeline, "prepare", raise_server_error)
    results = score_charts(scorer, [make_chart(index) for index in range(4)])
    assert (calls, all(result.error for result in results)) == ([4], True)
    response = service.post("/predict", json=make_chart(1))
    assert (response.status_code, "127.0.0.1" in response.text) == (503, False)
