"""The service through HTTP: its agreement with `predict`, its speed, and a soak test.

    python benchmarks/serving.py MODEL STUDY [--charts 300] [--larger 100 1000] [--soak 300]

The charts are a seeded sample of the study's. The server is the real command, in its own process.
"""

import argparse
import base64
import http.client
import itertools
import json
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

import chartfuse as cf
from chartfuse.study.study_file import Study

CLIENT_COUNT = 32


def build_requests(cohort, model):
    """Return each encounter as a request, with the variables as the source table spells them."""
    charts = cohort.encounters.select("id", "time").to_dicts()
    for chart in charts:
        chart |= {"variables": {}, "notes": [], "measurements": [], "codes": [], "images": []}
    for name in model.variable_kinds:
        for chart, cell in zip(
            charts, cohort.raw_encounters.get_cells(name, "benchmark"), strict=True
        ):
            chart["variables"][name] = cell
    for table in ("notes", "measurements", "codes", "images"):
        for row in getattr(cohort, table).drop("note_id", strict=False).to_dicts():
            chart = charts[row.pop("row")]
            if row["time"] == chart["time"]:
                del row["time"]
            if table == "measurements":
                row["value"] = row.pop("text") or row["value"]
            if table == "images":
                row["data"] = base64.b64encode(Path(row.pop("path")).read_bytes()).decode()
            chart[table].append(row)
    return charts


def merge_charts(charts, chart_count):
    """One chart with the notes and results of `chart_count` of `charts`."""
    selected = list(itertools.islice(itertools.cycle(charts), chart_count))
    rows = {
        table: [row for chart in selected for row in chart[table]]
        for table in ("notes", "measurements")
    }
    return charts[0] | rows


def encode_chart(chart):
    return json.dumps(chart, default=lambda moment: moment.isoformat()).encode()


@contextmanager
def start_service(model):
    command = [sys.executable, "-m", "chartfuse", "serve", model, "--port", "0"]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Serving"))
            print(f"ready after {time.perf_counter() - start_time:.1f} s")
            yield psutil.Process(process.pid), int(line.rpartition(":")[2])
        finally:
            process.terminate()
            print(f"lines logged while serving: {len(process.stderr.readlines())}")


def post_request(connection, body, path="/predict"):
    start_time = time.perf_counter()
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    content = response.read()
    return response.status, content, time.perf_counter() - start_time


def parse_risks(content):
    risks = json.loads(content)["risks"].values()
    return np.array([p for risk in risks for p in risk["probabilities"].values()])


def format_latencies(seconds):
    median, percentile_99 = np.percentile(seconds, [50, 99]) * 1000
    return f"median {median:.1f} ms, 99th percentile {percentile_99:.1f} ms, of {len(seconds):,}"


def measure_single_client(title, port, bodies, path="/predict"):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    statuses, contents, seconds = zip(
        *(post_request(connection, body, path) for body in bodies), strict=True
    )
    if set(statuses) != {200}:
        sys.exit(f"{title}: {Counter(statuses)}")
    print(f"{title}: {format_latencies(seconds)}; {np.median([*map(len, bodies)]) / 1000:.1f} kB")
    return np.array([*map(parse_risks, contents)]), np.median(seconds)


def run_soak_test(process, port, bodies, expected, seconds):
    end = time.monotonic() + seconds

    def run_client(number):
        connection, results = http.client.HTTPConnection("127.0.0.1", port), []
        for index in itertools.count(number, CLIENT_COUNT + 1):
            if time.monotonic() > end:
                break
            status, content, latency = post_request(connection, bodies[index % len(bodies)])
            error = (
                np.abs(parse_risks(content) - expected[index % len(bodies)]).max()
                if status == 200
                else 1
            )
            results.append((status, latency, error))
        return results

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        client_results, memory = pool.map(run_client, range(CLIENT_COUNT)), []
        for _ in range(10):
            time.sleep(seconds / 10)
            memory.append(process.memory_info().rss / 1e6)
        statuses, latency, error = zip(*itertools.chain(*client_results), strict=True)
    elapsed = time.monotonic() - end + seconds
    print(
        f"{CLIENT_COUNT} clients for {seconds} s: {len(latency) / elapsed:.0f} a second; "
        + format_latencies(latency)
    )
    print(
        f"  statuses: {dict(Counter(statuses))}; largest difference from predict: {max(error):.1e}"
    )
    print(f"  resident MB at each tenth: {' '.join(f'{size:.0f}' for size in memory)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("study")
    parser.add_argument("--charts", type=int, default=300)
    parser.add_argument("--larger", type=int, nargs="*", default=[], metavar="TIMES")
    parser.add_argument("--soak", type=int, default=0, metavar="SECONDS")
    arguments = parser.parse_args()
    model, cohort = (
        cf.load(arguments.model),
        Study.read(arguments.study).read_cohort(arguments.charts),
    )
    expected = np.hstack([*model.predict_proba(cohort).values()])
    charts = build_requests(cohort, model)
    bodies = [*map(encode_chart, charts)]
    with start_service(arguments.model) as (process, port):
        risks, median = measure_single_client("one client", port, bodies)
        print(f"  largest difference from predict: {np.abs(risks - expected).max():.1e}")
        measure_single_client(
            "with evidence", port, bodies[: len(bodies) // 10 + 1], "/predict?evidence=true"
        )
        for chart_count in arguments.larger:
            large = [
                encode_chart(merge_charts(charts[index:], chart_count))
                for index in range(min(5, len(charts)))
            ]
            _, large_median = measure_single_client(
                f"{chart_count} charts' notes and results in one", port, large
            )
            print(f"  {large_median / median:.1f} times as long as one")
        if arguments.soak:
            run_soak_test(process, port, bodies, expected, arguments.soak)


if __name__ == "__main__":
    main()
