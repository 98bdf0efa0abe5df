import tomllib

import polars as pl
import pytest

import chartfuse as cf
from chartfuse.agents.prompts import ChatBuilder, build_instructions, load_phrases
from chartfuse.agents.tasks import apply_ready_task, load_ready_tasks
from chartfuse.cli import main
from chartfuse.engines.agent_settings import AGENT_NAMES, AgentSettings
from chartfuse.outcomes.targets import build_targets

STUDY = '[data]\nencounters = "absent.csv"\n[task]\nlabels = ["y"]\nquestion = "Why {{ 1 + 1 }}?"\n'


@pytest.mark.parametrize("language", ["en", "fr"])
@pytest.mark.parametrize("name", load_ready_tasks())
def test_each_ready_task_reaches_every_agent(name, language):
    task = apply_ready_task(cf.Task(labels=["y"], ready=name, language=language))
    for agent in AGENT_NAMES:
        prompt = build_instructions(agent, task, AgentSettings())
        assert all(part in prompt for part in (task.criteria, task.confounders))
        assert (task.question in prompt) == (agent != "images")
        assert ("français" in prompt) == (language == "fr")
    assert load_phrases(language).keys() == load_phrases("en").keys()


def test_a_trauma_task_grades_injury_scores_and_keeps_the_users_question():
    task = apply_ready_task(cf.Task(labels=["ais"], ready="chest-trauma", question="Mine?"))
    targets = build_targets(task, cf.Cohort(pl.DataFrame({"ais": [0, 1, 2, 3, 5]})))
    assert task.question == "Mine?"
    assert targets.labels[0].classes == ("negative", "moderate", "serious")
    assert targets.y[:, 0].tolist() == [0, 1, 1, 2, 2]
    assert "negative, moderate, serious" in build_instructions(
        "aggregator", task, AgentSettings(verdict=True)
    )


def test_a_misspelled_ready_task_gets_a_suggestion():
    with pytest.raises(cf.InputError, match="Did you mean 'chest-trauma'"):
        apply_ready_task(cf.Task(ready="chest_trauma"))


def test_examples_come_between_the_instructions_and_the_chart():
    settings = AgentSettings.parse({"text": {"examples": [{"input": "in", "output": "out"}]}}, "")
    chat = ChatBuilder("text", cf.Task(labels=["y"]), settings).build_chat("chart")
    assert [message["role"] for message in chat] == ["system", "user", "assistant", "user"]
    assert [message["content"].split()[0] for message in chat[1:]] == ["in", "out", "chart"]


def test_prompts_written_as_files_can_be_edited_and_are_never_overwritten(tmp_path, capsys):
    study = tmp_path / "study.toml"
    study.write_text(STUDY)
    with pytest.raises(SystemExit, match="0"):
        main(["prompts", str(study), "--out", str(tmp_path / "prompts")])
    printed_toml = capsys.readouterr().out
    assert tomllib.loads(printed_toml)["agents"]["text"] == {"prompt": "prompts/text.txt"}
    default_prompts = cf.prompts(study)
    assert "Why {{ 1 + 1 }}?" in default_prompts["text"]
    study.write_text(STUDY + printed_toml)
    (tmp_path / "prompts" / "aggregator.txt").write_text("Edited {{ 2 + 2 }}.\n")
    assert cf.prompts(study) == default_prompts | {"aggregator": "Edited {{ 2 + 2 }}."}
    with pytest.raises(cf.InputError, match="may hold your edits"):
        cf.prompts(study, tmp_path / "prompts")


def test_an_llm_drafts_a_prompt_for_each_agent(tmp_path, tiny_llm):
    (tmp_path / "study.toml").write_text(STUDY)
    drafts = cf.prompts(tmp_path, draft=True, overrides={"models.llm": tiny_llm})
    assert len({*drafts.values(), *cf.prompts(tmp_path).values()}) == 2 * len(AGENT_NAMES)


@pytest.mark.parametrize(
    ("prompt", "user_message"),
    [("List the drugs.", "chart"), ("List the drugs.\n{chart}\nBe brief.", "chart\n\nBe brief.")],
)
def test_a_custom_prompt_is_the_whole_instruction(prompt, user_message):
    settings = AgentSettings(aggregator={"prompt": prompt})
    chat = ChatBuilder("aggregator", cf.Task(labels=["y"]), settings).build_chat("chart")
    assert [message["content"] for message in chat] == ["List the drugs.", user_message]


def test_a_default_prompt_shows_all_that_the_model_is_told():
    task, settings = cf.Task(labels=["y"]), AgentSettings()
    copied = AgentSettings(aggregator={"prompt": build_instructions("aggregator", task, settings)})
    chats = [ChatBuilder("aggregator", task, item).build_chat("x") for item in (settings, copied)]
    assert chats[0] == chats[1]
