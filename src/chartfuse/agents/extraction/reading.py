"""Has the language model read the excerpts of each chart, for several questions at once."""

from collections.abc import Mapping, Sequence
from itertools import count, groupby
from operator import itemgetter

from chartfuse.agents.client import LanguageModelClient
from chartfuse.agents.extraction import candidates
from chartfuse.agents.extraction.candidates import NO_ANSWER, Candidate
from chartfuse.agents.extraction.excerpts import Excerpt, select_excerpts
from chartfuse.agents.extraction.prompts import build_chat
from chartfuse.agents.extraction.query import Query
from chartfuse.agents.extraction.scoring import PRIOR_WEIGHTS, choose_candidate
from chartfuse.agents.extraction.statements import split_sections
from chartfuse.cohort import Cohort
from chartfuse.cohort.event_spans import expand_events
from chartfuse.cohort.question import FittedQuestion
from chartfuse.engines.backend import ChoiceRequest

type Readings = dict[str, list[list[Candidate]]]
"""By question name, the candidate answers of each encounter."""


def read_charts(
    cohort: Cohort, questions: Mapping[str, FittedQuestion], client: LanguageModelClient
) -> Readings:
    """Return the candidate answers to `questions` for each encounter of `cohort`.

    They come from the latest note that states an answer, and depend on no review. An earlier note
    is read by `client` only if the later ones do not say.
    """
    queries = {name: Query(item.settings, item.synonyms) for name, item in questions.items()}
    readings: Readings = {name: [[NO_ANSWER]] * len(cohort) for name in questions}
    pending = _select_all_excerpts(cohort, queries)
    for depth in count():
        pending = {key: excerpts for key, excerpts in pending.items() if depth < len(excerpts)}
        if not pending:
            break
        requests = [
            ChoiceRequest(
                build_chat(
                    questions[name].prompt,
                    candidates.format_question(excerpts[depth], queries[name]),
                ),
                candidates.list_replies(excerpts[depth], queries[name]),
            )
            for (_, name), excerpts in pending.items()
        ]
        results = client.score_choices("extraction", requests)
        for (row, name), probabilities in zip(list(pending), results, strict=True):
            excerpt = pending[row, name][depth]
            options = candidates.build_candidates(excerpt, queries[name], probabilities)
            is_stated = choose_candidate(options, PRIOR_WEIGHTS)[0].value is not None
            if is_stated or not depth:
                readings[name][row] = options
            if is_stated:
                del pending[row, name]
    return readings


def _select_all_excerpts(
    cohort: Cohort, queries: Mapping[str, Query]
) -> dict[tuple[int, str], Sequence[Excerpt]]:
    """Return the excerpts by row and question name. Each chart is tokenized once."""
    excerpts: dict[tuple[int, str], Sequence[Excerpt]] = {}
    all_notes = expand_events(cohort.notes).select("row", "text")
    family_modes = {query.is_about_family for query in queries.values()}
    for row, notes in groupby(all_notes.iter_rows(), itemgetter(0)):
        texts = [text for _, text in notes]
        sections = {mode: split_sections(texts, mode) for mode in family_modes}
        for name, query in queries.items():
            selected = select_excerpts(sections[query.is_about_family], query)
            excerpts[row, name] = [
                x for x in selected if len(candidates.list_replies(x, query)) > 1
            ]
    return excerpts
