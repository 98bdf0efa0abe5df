"""Chart review against the sources' own columns, and its speed against the plain loop.

python benchmarks/extraction.py accuracy STUDIES --cache DIR
python benchmarks/extraction.py speed STUDIES --cache DIR [--reports 12]
python benchmarks/extraction.py context STUDIES --cache DIR

STUDIES holds `injuries` and `pathology`. Times are CPU seconds on one thread.
"""

import argparse
import tempfile
import time
from pathlib import Path

import extraction_data as data
import polars as pl
import torch
from sklearn.metrics import cohen_kappa_score

import chartfuse as cf
from chartfuse.agents.client import LanguageModelClient
from chartfuse.engines.backend import ChoiceRequest
from chartfuse.engines.settings import ModelSettings
from chartfuse.run_context import RunContext

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
REVIEW_COUNT = 100
GRADE_QUESTION = {"report_grade": data.PATHOLOGY_QUESTIONS["report_grade"]}


def extract(charts, questions, cache, **options):
    """Return the answers with their `text` and `truth`, and the other tables that were written."""
    keys = {"encounters": charts.select("id", "text"), "id": "id", "text": ["text"]}
    study = {"data": keys | {"extract": questions}, "models": {"llm": MODEL}}
    with tempfile.TemporaryDirectory() as out:
        answers = cf.extract(study | {"run": {"cache": cache and str(cache)}}, out, **options)
        tables = {x.stem: pl.read_csv(x, infer_schema=False) for x in Path(out).glob("*.csv")}
    truth = list_truth(charts, questions)
    return answers.join(truth, on=["id", "name"], maintain_order="left"), tables


def list_truth(charts, questions):
    keys = {"index": ["id", "text"], "variable_name": "name", "value_name": "truth"}
    return charts.unpivot(list(questions), **keys)


def compute_kappa(answers):
    """An empty value counts as "no" to a yes/no question, and as incorrect otherwise."""
    answers = answers.drop_nulls("truth")
    fallback = "no" if answers["truth"][0] in ("no", "yes") else ""
    return cohen_kappa_score(answers["truth"], answers["value"].fill_null(fallback))


def report_kappas(title, answers):
    for (name,), rows in answers.group_by("name", maintain_order=True):
        answered, quoted = rows.drop_nulls("value"), rows.drop_nulls("quote")
        verbatim_count = quoted["text"].str.contains(quoted["quote"], literal=True).sum()
        line = f"{name}, {title}: kappa {compute_kappa(rows):.3f} on {rows['truth'].count()}"
        if "yes" not in rows["truth"]:
            line += f" ({compute_kappa(answered):.3f} where answered)"
        print(
            f"{line}; {len(rows) - len(answered)} empty; "
            f"{verbatim_count} of {len(quoted)} quotes verbatim",
            flush=True,
        )


def measure_accuracy(charts, questions, cache):
    answers, tables = extract(charts, questions, cache, sample=REVIEW_COUNT)
    report_kappas("no reviews", answers)
    truth = answers.select("id", "name", reviewed="truth")

    def answer_unreviewed(reviews):
        learned, tables = extract(charts, questions, cache, reviewed=reviews)
        return learned.join(reviews, on=["id", "name"], how="anti"), tables["agreement"]

    thirds = [truth.join(part, on="id", how="semi") for part in charts.iter_slices(REVIEW_COUNT)]
    report_kappas("each third reviewed in turn", pl.concat(answer_unreviewed(x)[0] for x in thirds))
    remaining, agreement = answer_unreviewed(truth.join(tables["review"], ["id", "name"], "semi"))
    report_kappas("the sheet reviewed", remaining)
    print("The command's own estimate:", *agreement.filter(metric="kappa").rows())


def build_plain_request(text, keys):
    options = keys.get("classes", ["Yes", "No"])
    content = f"{text}\n\n{keys['question']} Answer with one of: {', '.join(options)}."
    return ChoiceRequest([{"role": "user", "content": content}], options)


def time_plain_loop(client, requests):
    """Return the seconds of `generate` on `requests`: timed on the median one, scaled by tokens."""
    from transformers import AutoModelForCausalLM

    prompts = sorted(client.chat_format.encode_chats([chat for chat, _ in requests]), key=len)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt, start = prompts[len(prompts) // 2], time.process_time()
    model.generate(torch.tensor([prompt]), max_new_tokens=1, do_sample=False)
    rate, token_count = len(prompt) / (time.process_time() - start), sum(map(len, prompts))
    print(f"The plain loop reads {token_count} tokens, at {rate:.1f} a second.", flush=True)
    return token_count / rate


def measure_speed(charts, report_count, cache):
    sample, questions = charts.head(report_count), data.PATHOLOGY_QUESTIONS
    start = time.process_time()
    answers, _ = extract(sample, questions, cache=None)
    seconds = time.process_time() - start
    print(f"Chartfuse takes {seconds:.0f} s, with loading and an empty cache.")
    report_kappas("Chartfuse", answers)
    columns = "id", "value", "probability", "quote"
    in_cohort = extract(charts, GRADE_QUESTION, cache)[0].select(columns)
    changed = answers.filter(name="report_grade").join(in_cohort, columns, "anti", nulls_equal=True)
    print(f"{len(changed)} of {report_count} grades differ from those in the batch of 300.")

    client = LanguageModelClient(RunContext(ModelSettings(llm=MODEL), cache=cache))
    requests = [build_plain_request(x, questions[y]) for x, y in answers["text", "name"].rows()]
    plain_seconds = time_plain_loop(client, requests)
    print(
        f"It takes {plain_seconds:.0f} s: {plain_seconds / seconds:.1f} times as long.", flush=True
    )
    report_plain_kappas(sample, questions, client)


def report_plain_kappas(charts, questions, client):
    """Take the likeliest option of each plain prompt, with each report's tokens computed once."""
    rows = []
    for chart in charts.iter_rows(named=True):
        requests = [build_plain_request(chart["text"], keys) for keys in questions.values()]
        results = zip(questions, requests, client.score_choices("plain", requests), strict=True)
        rows += [(name, x.options[result.argmax()], chart[name]) for name, x, result in results]
    plain = pl.DataFrame(rows, ["name", "value", "truth"], orient="row")
    plain = plain.with_columns(pl.col("value").replace(["Yes", "No"], ["yes", "no"]))
    for (name,), answers in plain.group_by("name", maintain_order=True):
        count = answers["truth"].count()
        print(f"{name}, plain: kappa {compute_kappa(answers):.3f} on {count}", flush=True)


def measure_context(cache):
    names = ["kind", "language", "question", "notes", "truth"]
    cases = pl.DataFrame(data.CONTEXT_CASES, names, orient="row").with_row_index("id")
    results = []
    for (question,), rows in cases.group_by("question", maintain_order=True):
        notes = rows.select("id", text="notes").explode("text")
        notes = notes.with_columns(time=pl.date(2024, 1, pl.int_range(1, pl.len() + 1).over("id")))
        keys = {"encounters": rows.select("id", time=pl.date(2024, 2, 1)), "notes": notes}
        keys |= {"id": "id", "time": "time", "extract": {"x": {"question": question}}}
        with tempfile.TemporaryDirectory() as out:
            study = {"data": keys, "models": {"llm": MODEL}, "run": {"cache": str(cache)}}
            results.append(rows.with_columns(cf.extract(study, out)["value"]))
    is_correct = pl.col("value").fill_null("no") == pl.col("truth")
    print(pl.concat(results).group_by("kind", "language").agg(is_correct.sum(), pl.len()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "speed", "context"])
    parser.add_argument("studies", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--reports", type=int, default=12)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cache, reports = arguments.cache.resolve(), data.read_pathology(arguments.studies)
    if arguments.part == "accuracy":
        measure_accuracy(data.read_injuries(arguments.studies), data.INJURY_QUESTIONS, cache)
        measure_accuracy(reports, GRADE_QUESTION, cache)
    elif arguments.part == "speed":
        measure_speed(reports, arguments.reports, cache)
    else:
        measure_context(cache)


if __name__ == "__main__":
    main()
