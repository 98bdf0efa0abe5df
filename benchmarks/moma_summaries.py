"""Counts the summaries that are empty, or that hold a number that their chart lacks.

    python benchmarks/moma_summaries.py STUDY OUT

OUT is the directory of a `summarize`, or of a run of `moma`. No code of the evidence check is used.
"""

import argparse
import json
import re
from pathlib import Path

from chartfuse.agents.charts import format_structured_data
from chartfuse.study.study_file import Study


def find_numbers(text):
    return {float(number) for number in re.findall(r"\d+(?:\.\d+)?", text.replace(",", " "))}


def read_chart_texts(study):
    cohort = Study.read(study).read_cohort()
    texts = format_structured_data(cohort)
    for table, column in ((cohort.notes, "text"), (cohort.images, "report")):
        for row, text in table.select("row", column).drop_nulls().iter_rows():
            texts[row] += f"\n{text}"
    return dict(zip(cohort.encounters["id"], texts, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    charts = read_chart_texts(options.study)
    lines = map(json.loads, (options.out / "summaries.jsonl").read_text().splitlines())
    summaries = [line for line in lines if line["agent"] == "aggregator"]

    def count_inventions(select_text):
        return sum(
            not find_numbers(select_text(line)) <= find_numbers(charts[line["id"]])
            for line in summaries
        )

    print(f"{len(summaries)} summaries, {sum(not line['text'] for line in summaries)} empty")
    print(f"with a number that the chart lacks: {count_inventions(lambda line: line['text'])}")
    print(f"the same in dropped text: {count_inventions(lambda line: ' '.join(line['dropped']))}")


if __name__ == "__main__":
    main()
