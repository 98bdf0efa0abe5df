"""What is read of a chart and answered, by a model that only looks for the words it is given."""

import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from chartfuse.agents.extraction.reading import read_charts
from chartfuse.agents.extraction.scoring import PRIOR_WEIGHTS, choose_candidate
from chartfuse.cohort.question import FittedQuestion, QuestionSettings

ASTHMA = {"question": "Does the patient have asthma?"}
ASTHME = {"question": "Le patient a-t-il de l'asthme ?"}
NYHA = {"question": "What is the NYHA class?", "classes": ["C1", "C2", "C3", "C4"]}
WEIGHT = {"question": "What is the weight?", "kind": "number", "unit": "kg"}
FILLER = "The wound is clean and dry. Sleeps well, and walks to the shops every morning.\n" * 12


class KeywordClient:
    """Says yes if it reads "asthm", even when negated, and is undecided about all else."""

    def __init__(self):
        self.excerpts = []

    def score_choices(self, stage, requests):
        for chat, options in requests:
            self.excerpts.append(chat[-1]["content"].rpartition("\n\n")[0])
            weights = np.ones(len(options))
            if options[0] == "Yes":
                weights = np.array([4, 1, 1] if "asthm" in self.excerpts[-1].lower() else [1, 4, 4])
            yield weights / weights.sum()


def answer_question(notes, keys, synonyms=()):
    """Return the value and the quote for the chart of `notes`, and the excerpts that were read."""
    times = [f"2024-01-{day:02}" for day in range(1, len(notes) + 1)]
    cohort = cf.Cohort(
        pl.DataFrame({"id": ["a"], "time": ["2024-02-01"]}),
        id="id",
        time="time",
        notes=pl.DataFrame({"id": "a", "time": times, "text": notes}),
    )
    question = FittedQuestion(
        settings=QuestionSettings(**keys), model={}, prompt=[], synonyms=synonyms, weights={}
    )
    (candidates,) = read_charts(cohort, {"x": question}, client := KeywordClient())["x"]
    value, quote, _ = choose_candidate(candidates, PRIOR_WEIGHTS)[0]
    assert quote is None or any(quote in note for note in notes)
    return value, quote, client.excerpts


@pytest.mark.parametrize(
    ("note", "keys", "expected"),
    [
        ("Known asthma. No fever.", ASTHMA, "yes"),
        ("No history of asthma.", ASTHMA, "no"),
        ("Pas d'asthme.", ASTHME, "no"),
        ("Sprained ankle.", ASTHMA, None),
        ("Her mother has asthma. Sprained ankle.", ASTHMA, None),
        ("Family history of diabetes, stroke and asthma.", ASTHMA, None),
        ("Family history:\n- diabetes\n- asthma\nPlan: rest", ASTHMA, None),
        ("Family history:\n- diabetes\nProblems: asthma", ASTHMA, "yes"),
        ("Cough; asthma in his father.", ASTHMA, None),
        ("Father has eczema, but she has asthma.", ASTHMA, "yes"),
        ("Mother reports that he has asthma.", ASTHMA, "yes"),
        ("BROUGHT BY MOTHER FOR ASTHMA", ASTHMA, "yes"),
        ("Sa sœur a de l'asthme.", ASTHME, None),
        ("Antécédents familiaux : asthme.", ASTHME, None),
        ("Asthme chez le père.", ASTHME, None),
        ("Son asthme est stable.", ASTHME, "yes"),
        ("Her mother has asthma.", {"question": "Is there a family history of asthma?"}, "yes"),
    ],
)
def test_negation_and_family_history(note, keys, expected):
    assert answer_question([note], keys)[0] == expected


@pytest.mark.parametrize(
    ("notes", "keys", "expected", "quote"),
    [
        (["Asthma.", "Tests show no asthma."], ASTHMA, "no", "Tests show no asthma."),
        (["No asthma.", "New asthma.", "Sprained ankle."], ASTHMA, "yes", "New asthma."),
        (["Asthme.\nRectificatif : pas d'asthme."], ASTHME, "no", "Rectificatif : pas d'asthme."),
        (["NYHA class II.\nAddendum: class III."], NYHA, "C3", "Addendum: class III."),
        (["NYHA class II.\nAddendum: slept well."], NYHA, "C2", "NYHA class II."),
    ],
)
def test_the_latest_statement_wins(notes, keys, expected, quote):
    assert answer_question(notes, keys)[:2] == (expected, quote)


@pytest.mark.parametrize("statement", ["Dyspnoea, NYHA class III.", "NYHA class:\n3 (marked)"])
def test_only_the_relevant_passage_of_a_long_note_is_read(statement):
    value, quote, excerpts = answer_question([f"{FILLER}{statement}\n\n{FILLER}"], NYHA)
    assert (value, quote, excerpts) == ("C3", statement, [" ".join(statement.split())])


def test_a_long_note_is_read_only_if_it_has_a_term_a_keyword_or_a_synonym():
    notes = [f"{FILLER}Uses a bronchodilator.\n{FILLER}"]
    assert answer_question(notes, ASTHMA) == (None, None, [])
    for keys, synonyms in (({"keywords": ["bronchodilator"]}, ()), ({}, ["bronchodilators"])):
        assert answer_question(notes, ASTHMA | keys, synonyms)[2] == ["Uses a bronchodilator."]


def test_text_without_punctuation_is_cut_around_the_term():
    note = "walks every morning " * 200 + "known asthma " + "sleeps well " * 200
    value, quote, _ = answer_question([note], ASTHMA)
    assert value == "yes" and "asthma" in quote and len(quote) < 200


@pytest.mark.parametrize(
    ("note", "keys", "expected"),
    [
        ("Seen today. Weight 71,5 kg after 3 days.", WEIGHT, "71.5"),
        ("Weight 160 lbs.", WEIGHT, None),
        ("Weight not recorded.", WEIGHT, None),
        ("T-score: -2.6", {"question": "What is the T-score?", "kind": "number"}, "-2.6"),
    ],
)
def test_a_number_stands_in_its_quote_with_the_right_unit(note, keys, expected):
    value, quote, _ = answer_question([note], keys)
    assert value == expected
    assert expected is None or expected in quote.replace(",", ".")
