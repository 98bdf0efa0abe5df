import json

import chartfuse as cf
from chartfuse.agents import pipeline
from chartfuse.study.commands.demo import write_demo


def test_summaries_made_in_batches_match_their_encounters(
    tmp_path, tiny_llm, tiny_vision, monkeypatch
):
    study = write_demo(tmp_path / "study", 11)
    overrides = {"models.llm": tiny_llm, "models.vision": tiny_vision, "agents.max_tokens": 6}
    overrides["models.engine"] = "transformers"

    def summarize_study():
        table = cf.summarize(study, tmp_path / "out", overrides=overrides)
        return table, sorted((tmp_path / "out/summaries.jsonl").read_text().splitlines())

    monkeypatch.setattr(pipeline, "_CHARTS_PER_BATCH", 4)
    table, lines = summarize_study()
    for generation in map(json.loads, lines):
        if generation["agent"] == "aggregator":
            assert f"Bed {int(generation['id'][1:])}." in generation["messages"][-1]["content"]
            assert table.filter(id=generation["id"])["summary"].item() == generation["text"]
    monkeypatch.undo()
    assert summarize_study()[1] == lines
