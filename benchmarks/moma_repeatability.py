"""How far a MoMA risk moves with the batch, the interface and the engine, with empty caches.

    python benchmarks/moma_repeatability.py MODEL STUDY [--charts 32] [--alone 8]

Each engine scores a seeded sample in one batch. The first charts of it are then scored in every
other way, and each line gives the largest change in any risk.
"""

import argparse
import http.client
import tempfile
from pathlib import Path

import numpy as np
from serving import build_requests, encode_chart, parse_risks, post_request, start_service

import chartfuse as cf
from chartfuse.study.study_file import Study

ENGINES = ("openvino", "transformers")


def score_cohort(model, cohort):
    """Return the risks and summaries of `cohort`. The models stay loaded, but no result does."""
    with (
        tempfile.TemporaryDirectory() as directory,
        model.run_context.use_cache_directory(Path(directory)),
    ):
        prediction = model.fitted.predict(cohort)
        texts = [item.text for item in prediction.generations if item.agent == "aggregator"]
    return np.hstack(prediction.values), np.array(texts)


def score_through_command(path, study, cohort):
    table = cf.predict(path, study, limit=len(cohort))
    by_id = dict(table.group_by("id").agg("probability").iter_rows())
    return np.array([by_id[encounter_id] for encounter_id in cohort.encounters["id"]])


def score_through_service(path, bodies, routes):
    """Post each of `bodies` to all `routes`, and return the risks from the last route."""
    with start_service(str(path)) as (_, port):
        connection, risks = http.client.HTTPConnection("127.0.0.1", port), []
        for body in bodies:
            responses = [post_request(connection, body, route) for route in routes]
            if statuses := {status for status, _, _ in responses} - {200}:
                raise SystemExit(f"The service answered {statuses}.")
            risks.append(parse_risks(responses[-1][1]))
    return np.array(risks)


def measure_engine(engine, options, cohort, directory):
    path, rows = directory / engine, np.arange(options.alone)
    model = cf.load(options.model, overrides={"models.engine": engine})
    model.save(path)
    risks, texts = score_cohort(model, cohort)

    def report_change(name, new_risks):
        print(f"{engine}, {name}: {np.abs(new_risks - risks[: len(new_risks)]).max():.1e}")

    for name in ("alone", "alone, repeated"):
        alone = [score_cohort(model, cohort.take(rows[[row]]))[0] for row in rows]
        report_change(name, np.vstack(alone))
    report_change("predict", score_through_command(path, options.study, cohort))
    bodies = [*map(encode_chart, build_requests(cohort.take(rows), model))]
    report_change("POST /predict", score_through_service(path, bodies, ["/predict"]))
    report_change("after /explain", score_through_service(path, bodies, ["/explain", "/predict"]))
    return risks, texts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("study")
    parser.add_argument("--charts", type=int, default=32)
    parser.add_argument("--alone", type=int, default=8)
    options = parser.parse_args()
    cohort = Study.read(options.study).read_cohort(options.charts)
    with tempfile.TemporaryDirectory() as directory:
        risks, texts = zip(
            *(measure_engine(engine, options, cohort, Path(directory)) for engine in ENGINES),
            strict=True,
        )
    changes = np.abs(risks[0] - risks[1]).max(axis=1)
    print(
        f"between the engines: {(texts[0] != texts[1]).sum()} of {len(cohort)} summaries changed; "
        f"risks moved by {changes.mean():.3f} on average, {changes.max():.3f} at most"
    )


if __name__ == "__main__":
    main()
