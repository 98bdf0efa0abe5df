import json
import random

import polars as pl
import pytest

import chartfuse as cf
from chartfuse.cli import main
from chartfuse.readers.brat import read_brat


def run_entities_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["entities", *map(str, arguments)])
    return exit_info.value.code


def write_corpus(directory, document_count):
    directory.mkdir(exist_ok=True)
    rng = random.Random(0)
    for number in range(document_count):
        text, lines = "", []
        for index in range(6):
            prefix, sign = (
                rng.choice(["Patient with ", "No "]),
                rng.choice(["fever", "mild pain", "œdème"]),
            )
            text += prefix
            lines.append(f"T{index}\tSign {len(text)} {len(text) + len(sign)}\t{sign}")
            lines += [f"A{index}\tNegated T{index}"] * (prefix == "No ")
            text += f"{sign}, and stable. "
        (directory / f"{number}.txt").write_text(text, encoding="utf-8")
        (directory / f"{number}.ann").write_text("\n".join(lines), encoding="utf-8")
    return directory


@pytest.fixture(scope="module")
def tagger(tmp_path_factory, tiny_encoder):
    directory = tmp_path_factory.mktemp("trained")
    options = ["--encoder", tiny_encoder, "--epochs", 20, "--learning-rate", 0.01]
    assert (
        run_entities_command(
            "train", write_corpus(directory / "brat", 40), "--out", directory / "tagger", *options
        )
        == 0
    )
    return directory / "tagger"


def test_a_trained_tagger_is_scored_on_held_out_documents(tagger):
    scores = json.loads((tagger / "scores.json").read_text())
    assert scores["documents"] == {"trained": 34, "tested": 6}
    assert scores["all"]["mentions"] == 36
    assert scores["all"]["f1"] > 0.95


def test_tagged_notes_are_brat_files_that_a_study_reads(tagger, tmp_path):
    notes = ["Patient with mild\npain, and stable. " * 40 + "No œdème, and stable.", "and stable."]
    pl.DataFrame({"visit": ["a", "b"], "note": notes}).write_csv(tmp_path / "visits.csv")
    (tmp_path / "study.toml").write_text("[data]\nencounters='visits.csv'\nid='visit'\ntext='note'")
    assert (
        run_entities_command("tag", tagger, tmp_path / "study.toml", "--out", tmp_path / "brat")
        == 0
    )
    cohort = cf.Cohort(tmp_path / "visits.csv", id="visit", text="note", entities=tmp_path / "brat")
    spans = cohort.entities.filter(note_id="a").select("start", "end").rows()
    assert [notes[0][start:end] for start, end in spans] == ["mild\npain"] * 40 + ["œdème"]


def test_negation_is_learned_and_written(tagger, tmp_path):
    expected = read_brat(write_corpus(tmp_path / "notes", 4))
    assert run_entities_command("tag", tagger, tmp_path / "notes", "--out", tmp_path / "brat") == 0
    assert read_brat(tmp_path / "brat") == expected
    assert {span.assertion for span in expected[0].spans} == {"present", "negated"}


def test_invalid_arguments_are_reported_and_nothing_is_overwritten(
    tagger, tiny_encoder, tmp_path, capsys
):
    brat, output_directory = write_corpus(tmp_path / "brat", 3), tmp_path / "out"
    pl.DataFrame({"visit": ["../a"], "note": ["pain"]}).write_csv(tmp_path / "visits.csv")
    (tmp_path / "study.toml").write_text("[data]\nencounters='visits.csv'\nid='visit'\ntext='note'")
    train = ["train", brat, "--encoder", tiny_encoder, "--out"]
    for arguments, message in [
        ([*train, output_directory], "at least 5 different documents"),
        ([*train, brat], "is not empty"),
        ([*train, output_directory, "--types", "Sing"], "Did you mean 'Sign'"),
        (
            ["tag", tiny_encoder, brat, "--out", output_directory],
            "not a token-classification model",
        ),
        (["tag", tagger, brat, "--out", brat], "is not empty"),
        (
            ["tag", tagger, tmp_path / "study.toml", "--out", output_directory],
            "named by its note_id",
        ),
    ]:
        assert run_entities_command(*arguments) == 2
        assert message in capsys.readouterr().err
    assert len(list(brat.iterdir())) == 6
    assert not output_directory.exists()
