import polars as pl
import pytest
from PIL import Image

import chartfuse as cf
from chartfuse.agents import pipeline
from chartfuse.engines.agent_settings import AgentSettings
from chartfuse.engines.settings import ModelSettings
from chartfuse.run_context import RunContext

TASK = cf.Task(labels=["died"], question="Will this patient die?")
ENCOUNTERS = pl.DataFrame({"id": ["a", "b", "c"], "age": [80, 41, None], "died": [1, 0, 0]})


@pytest.fixture
def create_context(tiny_llm, tiny_vision, tmp_path):
    models = ModelSettings(llm=tiny_llm, vision=tiny_vision, engine="transformers")
    return lambda **agents: RunContext(
        models, AgentSettings.parse({"max_tokens": 12, **agents}, "agents"), tmp_path / "cache"
    )


@pytest.fixture
def charts(tmp_path):
    for gray_level in (0, 120, 250):
        Image.new("L", (40, 40), gray_level).save(tmp_path / f"{gray_level}.png")
    images = {
        "id": ["a", "a", "b"],
        "path": [str(tmp_path / f"{gray_level}.png") for gray_level in (0, 120, 250)],
        "report": [None, None, "Clear lungs."],
    }
    return cf.Cohort(
        ENCOUNTERS,
        id="id",
        features=["age"],
        notes=pl.DataFrame({"id": ["a"], "text": ["Septic shock."]}),
        measurements=pl.DataFrame({"id": ["a"], "name": ["Lactate"], "value": [6.5]}),
        images=pl.DataFrame(images),
    )


def filter_by_agent(summaries, agent):
    return [item for item in summaries.generations if item.agent == agent]


def test_the_aggregator_reads_the_notes_and_then_each_specialist(charts, create_context):
    summaries = pipeline.summarize_charts(charts, TASK, create_context())
    assert [(item.agent, item.row) for item in summaries.generations] == [
        *[("images", 0), ("images", 0), ("measurements", 0)],
        *[("aggregator", row) for row in range(3)],
    ]
    complete, reported, empty = (item.source for item in filter_by_agent(summaries, "aggregator"))
    assert complete.startswith("Notes:\nSeptic shock.")
    assert all(item.text in complete for item in summaries.generations[:3])
    assert "Lactate 6.5" in filter_by_agent(summaries, "measurements")[0].source
    assert reported == "Image report:\nClear lungs.\n\nRecorded facts:\nage: 41"
    assert empty == "The chart is empty."


def test_no_prompt_depends_on_the_outcome(create_context):
    def list_chats(table):
        cohort = cf.Cohort(table, id="id", features=["age"])
        return [
            item.messages
            for item in pipeline.summarize_charts(cohort, TASK, create_context()).generations
        ]

    assert list_chats(ENCOUNTERS) == list_chats(ENCOUNTERS.with_columns(died=1 - pl.col("died")))


def test_a_second_pass_generates_nothing_until_an_input_changes(charts, create_context):
    def list_computed_stages(run_context):
        pipeline.summarize_charts(charts, TASK, run_context)
        stages = run_context.timings.stages
        return {
            name for name in stages if name != "load" and stages[name].items > stages[name].cached
        }

    assert list_computed_stages(create_context()) == {
        "image-encoder",
        "images",
        "measurements",
        "aggregator",
    }
    assert list_computed_stages(create_context()) == set()
    assert list_computed_stages(create_context(aggregator={"prompt": "Be brief."})) == {
        "aggregator"
    }
    Image.new("L", (40, 40), 60).save(charts.images["path"][0])
    assert {"image-encoder", "images"} <= list_computed_stages(create_context())


@pytest.mark.parametrize(("verified", "full_text"), [(True, True), (False, False)])
def test_a_long_chart_is_read_completely_in_chunks_that_fit(create_context, verified, full_text):
    sentences = [f"On day {day} the weight was {60 + day} kg." for day in range(300)]
    labs = pl.DataFrame(
        {"id": "b", "name": [f"Test {index}" for index in range(200)], "value": 1.5}
    )
    notes = pl.DataFrame({"id": ["a"], "text": [" ".join(sentences)]})
    cohort = cf.Cohort(ENCOUNTERS, id="id", notes=notes, measurements=labs)
    run_context = create_context(context=600, max_tokens=40, full_text=full_text)
    summaries = pipeline.summarize_charts(cohort, TASK, run_context, verified=verified)
    assert max(item.prompt_tokens + item.new_tokens for item in summaries.generations) <= 600
    sources = "\n".join(item.source for item in summaries.generations)
    assert all(sentence in sources for sentence in sentences)
    assert all(f"{name} 1.5" in sources for name in labs["name"])
    assert len(filter_by_agent(summaries, "aggregator")) == 3


def test_the_aggregator_reads_the_passages_that_the_task_asks_about(create_context):
    filler = [f"On day {day} the dressing was changed." for day in range(300)]
    text = " ".join([*filler[:250], "She drinks whisky daily.", *filler[250:]])
    cohort = cf.Cohort(ENCOUNTERS, id="id", notes=pl.DataFrame({"id": ["a"], "text": [text]}))
    task = cf.Task(labels=["died"], criteria="Drinks beer or whisky.")
    summary = pipeline.summarize_charts(cohort, task, create_context()).generations[0]
    assert "She drinks whisky daily." in summary.source
    assert len(summary.source) < len(text) / 4


def test_a_chart_no_longer_than_a_reply_is_its_own_summary(charts, create_context):
    run_context = create_context(max_tokens=200)
    summaries = pipeline.summarize_charts(charts.only(["notes", "measurements"]), TASK, run_context)
    assert summaries.texts[0] == "Notes:\nSeptic shock.\n\nRecorded facts:\nResults:\nLactate 6.5"
    assert [item.is_copied for item in summaries.generations] == [True] * 3
    assert not run_context.timings.count_misses()


@pytest.mark.parametrize(
    "settings", [{"full_text": True}, {"verdict": True}, {"aggregator": {"prompt": "Translate."}}]
)
def test_a_configured_aggregator_reads_short_charts_too(charts, create_context, settings):
    run_context = create_context(max_tokens=60, **settings)
    summaries = pipeline.summarize_charts(charts.only(["notes"]), TASK, run_context)
    assert [bool(item.messages) for item in summaries.generations] == [True] * 3


def test_a_context_too_small_for_a_chart_is_rejected_early(charts, create_context):
    with pytest.raises(cf.InputError, match=r"Raise agents\.context"):
        pipeline.locate_agent_models(charts, TASK, create_context(context=256, max_tokens=200))


def test_a_table_without_a_specialist_is_rejected_early(create_context):
    cohort = cf.Cohort(ENCOUNTERS, id="id", extras={"eeg": pl.DataFrame({"id": ["a"], "x": [1]})})
    with pytest.raises(cf.InputError, match=r"specialist for data\.extras\.eeg"):
        pipeline.locate_agent_models(cohort, TASK, create_context())
