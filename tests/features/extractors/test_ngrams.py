import numpy as np
import polars as pl
from sklearn.feature_extraction.text import CountVectorizer

from chartfuse import Cohort
from chartfuse.features.extractors import ngrams
from chartfuse.run_context import RunContext

TEXTS = ["no chest pain no fever", "douleur thoracique aiguë", "chest pain", "no"]


def count_ngrams(notes, visits):
    table = pl.DataFrame({"visit": visits, "text": notes})
    cohort = Cohort(table.select("visit").unique(maintain_order=True), id="visit", notes=table)
    return ngrams.NgramBlock().prepare(cohort, RunContext())


def test_counts_are_those_of_words_pairs_and_character_grams(monkeypatch):
    monkeypatch.setattr(ngrams, "_BYTES_PER_BATCH", 20)
    counts = count_ngrams([text.upper() for text in TEXTS], range(4))
    references = [
        CountVectorizer(ngram_range=(1, 2)),
        CountVectorizer(analyzer="char_wb", ngram_range=(3, 4)),
    ]
    halves = counts[:, : ngrams.BUCKET_COUNT], counts[:, ngrams.BUCKET_COUNT :]
    for half, reference in zip(halves, references, strict=True):
        expected = reference.fit_transform(TEXTS)
        np.testing.assert_array_equal((half @ half.T).toarray(), (expected @ expected.T).toarray())


def test_notes_of_an_encounter_are_summed_and_no_pair_spans_two_notes():
    separate = count_ngrams(TEXTS[:2], [1, 2])
    assert (count_ngrams(TEXTS[:2], [1, 1]) != separate[[0]] + separate[[1]]).nnz == 0


def test_a_word_of_one_patient_is_not_kept_even_as_a_hash():
    values = count_ngrams(["pain"] * 3 + ["rarename"] * 5, range(8))
    state = ngrams.NgramBlock().fit(values, np.array(list("abcddddd")))
    np.testing.assert_array_equal(state.buckets, values[[0]].indices)
