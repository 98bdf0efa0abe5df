from chartfuse.methods.migrations import migrate_model

PROMPTS = {name: {"prompt": "Summarize."} for name in ("text", "measurements", "aggregator")}


def migrate(method, settings, state):
    content = {"method": method, "settings": settings, "state": state, "task": {}}
    migrated = migrate_model(content | {"workspace": {"agents": PROMPTS}})
    assert migrate_model(migrated) == migrated
    return migrated


def test_a_cascade_keeps_the_papers_predictor_as_its_second_stage():
    settings = migrate("moma-cascade", {"repair": False, "rank": 8}, {})["settings"]
    assert settings == {"rank": 8, "second_stage": "moma-paper"}


def test_auto_keeps_the_papers_predictor_in_its_position_among_the_members():
    members = {"moma": {"predictor": {}}, "text-finetuned": {}}
    migrated = migrate("auto", {}, {"costly": members})
    assert list(migrated["state"]["costly"]) == ["moma-paper", "text-finetuned"]


def test_a_model_that_used_repair_opens_with_a_warning(caplog):
    assert migrate("moma-text-only", {"repair": True}, {})["method"] == "moma-paper"
    assert "`repair`, which no longer exists" in caplog.text
