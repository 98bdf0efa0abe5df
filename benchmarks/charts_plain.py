"""The plain pipeline: whole notes and one line per result, with the same prompts and limits."""

import time
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
import transformers

from chartfuse.agents.agent import Agent
from chartfuse.agents.charts import format_section, format_variables, join_nonempty
from chartfuse.agents.prompts import build_instructions
from chartfuse.engines.backend import GenerationResult
from chartfuse.engines.prompt import Prompt
from chartfuse.readers.images import load_image
from chartfuse.study.study_file import Study

STUDIES = ["discharge-labs", "chest-xray", "pathology", "fhir-bulk"]


def load_study_and_cohort(data, name, overrides=()):
    """Load the study `name`. `fhir-bulk` has each patient's last encounter and earlier notes."""
    if name != "fhir-bulk":
        study = Study.read(data / "studies" / name, overrides)
        return study, study.read_cohort()
    settings = [f"data.path={data.resolve() / 'formats' / name}", "data.lookback=200y"]
    settings += ["data.where=1=1", "models.preset=tiny", *overrides]
    study = Study.read("examples/fhir-mortality", settings)
    cohort = study.read_cohort().only(["notes"])
    last = cohort.encounters.with_row_index().sort("time").group_by("patient").last()
    return study, cohort.take(last["index"].sort().to_numpy())


def join_by_row(table, line, cohort, separator):
    texts = dict(table.group_by("row").agg(line.str.join(separator)).iter_rows())
    return [texts.get(row, "") for row in range(len(cohort))]


def join_notes(cohort):
    return join_by_row(cohort.notes, pl.col("text"), cohort, "\n\n")


def format_all_results(cohort):
    reference_range = pl.concat_str(pl.lit("("), "low", pl.lit("-"), "high", pl.lit(")"))
    value = pl.coalesce("text", pl.col("value").cast(pl.String))
    line = pl.concat_str("name", value, "unit", reference_range, separator=" ", ignore_nulls=True)
    return join_by_row(cohort.measurements, line, cohort, "\n")


class PlainChat(NamedTuple):
    agent: str
    prompt: Prompt
    reply: list[int]
    is_avoidable: bool
    """A specialist's chat on variables alone, which a more efficient pipeline would skip."""


def run_plain_pipeline(cohort, task, run_context, generate, image_reports):
    """Return the plain chats. `generate` maps an agent's name and prompts to reply token IDs."""
    chats, chat_format = [], Agent("text", task, run_context).llm.chat_format

    def create_agent(name, is_avoidable=False):
        def generate_and_record(_, requests, limits):
            limits = np.broadcast_to(limits, len(requests)).tolist()
            prompts = [*map(Prompt, chat_format.encode_chats(requests), limits, strict=True)]
            replies = generate(name, prompts)
            pairs = zip(prompts, replies, strict=True)
            chats.extend(PlainChat(name, *pair, is_avoidable) for pair in pairs)
            return [GenerationResult(chat_format.decode(ids), 0, len(ids)) for ids in replies]

        agent = Agent(name, task, run_context)
        agent.llm.generate = generate_and_record
        return agent

    rows, budget = range(len(cohort)), create_agent("aggregator").compute_chart_budget() - 32
    results = format_all_results(cohort)
    facts = [
        join_nonempty(pair, "\n") for pair in zip(format_variables(cohort), results, strict=True)
    ]
    for is_avoidable in (False, True):
        selected = [row for row in rows if facts[row] and is_avoidable != bool(results[row])]
        agent = create_agent("measurements", is_avoidable)
        facts, _ = agent.condense_texts(facts, [budget // 2] * len(rows), selected)
    sections = [join_nonempty(pair) for pair in zip(image_reports, facts, strict=True)]
    budgets = [budget - size for size in create_agent("text").llm.count_tokens(sections)]
    notes, _ = create_agent("text").condense_texts(join_notes(cohort), budgets)
    sources = [join_nonempty([format_section("Notes", notes[row]), sections[row]]) for row in rows]
    create_agent("aggregator").generate_summaries(rows, sources)
    return chats


class PlainLoop:
    """transformers `generate` in fp32, one chat at a time, so its time is a sum over the chats."""

    def __init__(self, files, lengths, new_tokens):
        self._model = files.load(transformers.AutoModelForCausalLM, dtype=torch.float32)
        self._lengths, rng = lengths, np.random.default_rng(0)
        self._time_tokens([9] * 20, 2)
        steps = [self._time_tokens(rng.integers(9, 9000, size), new_tokens) for size in lengths]
        self._prompt_token_seconds = np.array([times[0] for times in steps]) / lengths
        self._next_token_seconds = [np.median(np.diff(times)) for times in steps]
        del self._model

    def _time_tokens(self, ids, new_tokens):
        """Return the elapsed seconds at each of `new_tokens` tokens after the prompt `ids`."""
        ids, started, times = torch.tensor(np.array([ids])), time.perf_counter(), []

        def record_time(_, scores):
            times.append(time.perf_counter() - started)
            return scores

        greedy = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": None}
        mask = torch.ones_like(ids)
        self._model.generate(ids, attention_mask=mask, logits_processor=[record_time], **greedy)
        return times

    def estimate_seconds(self, chat):
        prompt_tokens, new_tokens = len(chat.prompt.ids), len(chat.reply)
        next_token_seconds = np.interp(
            prompt_tokens + new_tokens / 2, self._lengths, self._next_token_seconds
        )
        return (
            prompt_tokens * np.interp(prompt_tokens, self._lengths, self._prompt_token_seconds)
            + (new_tokens - 1) * next_token_seconds
        )


def time_plain_images(paths, task, run_context):
    """Return the mean seconds per image in `paths`, with the vision model's default tiling."""
    files, prompt = (
        run_context.model_pool.get_files("vision"),
        build_instructions("images", task, run_context.agents),
    )
    processor = files.load(transformers.AutoProcessor)
    model = files.load(transformers.AutoModelForImageTextToText, dtype=torch.float32)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    started = time.perf_counter()
    for path in paths:
        inputs = processor(text=[text], images=[[load_image(path)]], return_tensors="pt")
        model.generate(
            **inputs, max_new_tokens=run_context.agents.get_max_tokens("images"), do_sample=False
        )
    return (time.perf_counter() - started) / len(paths)
