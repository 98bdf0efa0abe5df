import polars as pl
import pytest

import chartfuse as cf
from chartfuse.labels.targets import Label
from chartfuse.methods.learner import merge_generations
from chartfuse.methods.learners.questions import Question
from chartfuse.outcomes.targets import build_targets
from tests.methods.planted import make_signal_table

TABLE = make_signal_table(60)
TASK = cf.Task(labels=["in_notes"])


@pytest.fixture
def create_model(tiny_llm):
    models = {"preset": "tiny", "llm": tiny_llm, "engine": "transformers"}
    return lambda **settings: cf.method("prompt-text", **models, **settings)


def test_free_answers_that_name_no_class_are_counted(create_model, caplog):
    cohort, model = (
        cf.Cohort(TABLE, id="visit", text="note"),
        create_model(answer="free", max_tokens=2),
    )
    pipeline = model.build_pipeline(cohort, TASK)
    result = pipeline.fit(pipeline.prepare(cohort).inputs, build_targets(TASK, cohort))
    assert result.details["answers"] == len(result.generations) == 60
    assert f"{result.details['unreadable answers']} of 60 answers name no class" in caplog.text
    batches = [result.generations, result.fitted.predict(cohort).generations]
    assert list(merge_generations(model.run_context, batches)) == result.generations


def test_a_chart_that_exceeds_the_context_is_condensed(create_model):
    cohort = cf.Cohort(TABLE.head(6).with_columns(pl.col("note") + " pain." * 500), text="note")
    model = create_model(agents={"context": 700, "max_tokens": 4}).fit(cohort, TASK)
    assert model.run_context.timings.stages["text"].items > 6


@pytest.mark.parametrize(
    ("answer", "expected_index"),
    [
        ("1", 1),
        ("Réponse : 0.", 0),
        ("Oui, probablement", 1),
        ("0 ou 1", None),
        ("0.8", None),
        ("10", None),
        ("", None),
    ],
)
def test_a_free_answer_is_parsed_only_if_it_is_unambiguous(answer, expected_index):
    question = Question.create(cf.Task(language="fr"), Label("décès", ("0", "1")))
    assert question.parse_answer(answer) == expected_index


def test_a_question_contains_the_task_and_the_classes_in_its_language():
    task = cf.Task(question="Quelle gravité ?", criteria=["choc", "coma"], language="fr")
    question = Question.create(task, Label("tri", ("bas", "haut"), ("peut attendre", "")))
    for part in ("médecin", "Quelle gravité ?", "choc; coma", "0 = bas (peut attendre)\n1 = haut"):
        assert part in question.instructions
