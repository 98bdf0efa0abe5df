"""TF-IDF on hashed words, word pairs and character n-grams. No word is ever stored."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl
from scipy import sparse

from chartfuse.cohort import Cohort
from chartfuse.features.extractors.base import FeatureBlock, FeatureState
from chartfuse.features.matrices import count_pairs, count_patients_per_column, sum_rows_by_group
from chartfuse.run_context import RunContext

BUCKET_COUNT = 2**20
"""Hash buckets for words and word pairs. As many buckets for character n-grams follow them."""
_WORD_PATTERN = r"[\p{L}\p{M}]+|\p{N}+(?:[.,]\p{N}+)?|[+<>%?]"
_PAIR_HASH_MULTIPLIER = 1_000_003
_BYTES_PER_BATCH = 4_000_000
_MIN_PATIENT_COUNT = 3
_MAX_COLUMN_COUNT = 200_000
_MAX_BINARY_SEARCH_ENTRIES = 20_000
_CHARACTER_NGRAMS = {
    "analyzer": "char_wb",
    "ngram_range": (3, 4),
    "n_features": BUCKET_COUNT,
    "alternate_sign": False,
    "norm": None,
    "dtype": np.float32,
}


@dataclass(frozen=True)
class NgramState(FeatureState):
    """The sorted hash `buckets` that are columns, and the inverse document frequency of each."""

    buckets: np.ndarray
    idf: np.ndarray = field(metadata={"key": "rarity"})


class NgramBlock(FeatureBlock):
    """The n-grams of an encounter's notes, with patients as the documents of TF-IDF."""

    state_class = NgramState

    def prepare(
        self, cohort: Cohort, run_context: RunContext, state: NgramState | None = None
    ) -> sparse.csr_array:
        """Return the n-gram counts of `cohort`, encounters by buckets."""
        key = "ngrams", len(cohort)
        return run_context.memoize(cohort.notes, key, lambda: _count_by_encounter(cohort))

    def get_presence_mask(self, values: sparse.csr_array) -> np.ndarray:
        """Return whether each row of `values` has a word."""
        return np.diff(values.indptr) > 0

    def fit(self, values: sparse.csr_array, patients: np.ndarray) -> NgramState:
        """Select the buckets of `values` that the most `patients` have."""
        counts = count_patients_per_column(values, patients)
        frequent = np.flatnonzero(counts >= _MIN_PATIENT_COUNT)
        ranking = np.argsort(-counts[frequent], kind="stable")
        buckets = np.sort(frequent[ranking[:_MAX_COLUMN_COUNT]])
        idf = 1 + np.log((1 + len(set(patients))) / (1 + counts[buckets]))
        return NgramState(buckets.astype(np.int32), idf.astype(np.float32))

    def transform(self, values: sparse.csr_array, state: NgramState) -> sparse.csr_array:
        """Return the sublinear TF-IDF of `values` for the buckets of `state`."""
        from sklearn.utils.sparsefuncs_fast import inplace_csr_row_normalize_l2

        matrix = _select_buckets(values, state.buckets)
        matrix.data = (1 + np.log(matrix.data)) * state.idf[matrix.indices]
        # Each half is normalized separately, or the many character n-grams outweigh the words.
        boundary = np.searchsorted(state.buckets, BUCKET_COUNT)
        halves = [matrix[:, :boundary], matrix[:, boundary:]]
        for half in halves:
            inplace_csr_row_normalize_l2(half)
        return sparse.hstack(halves, format="csr")

    def attribute_effects(
        self, cohort: Cohort, state: NgramState, effects: np.ndarray
    ) -> dict[str, float]:
        """Divide each n-gram's entry of `effects` among the words of `cohort` that produce it."""
        words = _split_words(cohort.notes["text"])
        by_word = _count_ngrams(words, np.arange(len(words)), len(words))[:, state.buckets]
        words = words.with_columns(effect=by_word @ (effects / np.maximum(by_word.sum(axis=0), 1)))
        return dict(words.group_by("word").agg(pl.sum("effect")).rows())


def _count_by_encounter(cohort: Cohort) -> sparse.csr_array:
    texts = cohort.notes["text"]
    batch_indices = texts.str.len_bytes().cast(pl.Int64).cum_sum() // _BYTES_PER_BATCH
    batches = [sparse.csr_array((0, 2 * BUCKET_COUNT), dtype=np.float32)]
    for notes in pl.DataFrame({"text": texts, "batch": batch_indices}).partition_by("batch"):
        words = _split_words(notes["text"])
        batches.append(_count_ngrams(words, words["note"].to_numpy(), len(notes)))
    by_note = sparse.vstack(batches, "csr")
    return sum_rows_by_group(by_note, cohort.notes["row"].to_numpy(), len(cohort))


def _select_buckets(values: sparse.csr_array, buckets: np.ndarray) -> sparse.csr_array:
    """Return `values[:, buckets]`. SciPy visits every bucket, which is slow for a few notes."""
    if values.nnz > _MAX_BINARY_SEARCH_ENTRIES or not len(buckets):
        return values[:, buckets]
    columns = np.minimum(np.searchsorted(buckets, values.indices), len(buckets) - 1)
    matches = np.flatnonzero(buckets[columns] == values.indices)
    entries = (values.data[matches], columns[matches], np.searchsorted(matches, values.indptr))
    return sparse.csr_array(entries, (values.shape[0], len(buckets)))


def _split_words(texts: pl.Series) -> pl.DataFrame:
    words = texts.str.normalize("NFKC").str.to_lowercase().str.extract_all(_WORD_PATTERN)
    return words.to_frame("word").with_row_index("note").explode("word").drop_nulls()


def _count_ngrams(words: pl.DataFrame, groups: np.ndarray, group_count: int) -> sparse.csr_array:
    """Count the n-grams in each group of `words`. Each distinct word is hashed only once."""
    from sklearn.feature_extraction.text import HashingVectorizer
    from sklearn.utils import murmurhash3_32

    if words.is_empty():
        return sparse.csr_array((group_count, 2 * BUCKET_COUNT), dtype=np.float32)
    vocabulary, shape = words["word"].unique().sort().to_list(), (group_count, BUCKET_COUNT)
    word_ids = words["word"].cast(pl.Enum(vocabulary)).to_physical().to_numpy()
    hashes = np.array([murmurhash3_32(word, positive=True) for word in vocabulary])[word_ids]
    pair_ends = np.flatnonzero(np.diff(words["note"].to_numpy()) == 0) + 1
    pair_hashes = hashes[pair_ends - 1] * _PAIR_HASH_MULTIPLIER + hashes[pair_ends]
    word_counts = count_pairs(
        np.r_[groups, groups[pair_ends]], np.r_[hashes, pair_hashes] % BUCKET_COUNT, shape
    )
    # A sparse product has a cost per column, so it is computed on the occupied buckets only.
    by_word = HashingVectorizer(**_CHARACTER_NGRAMS).transform(vocabulary)
    buckets, columns = np.unique(by_word.indices, return_inverse=True)
    compressed = sparse.csr_array((by_word.data, columns.astype(np.int32), by_word.indptr))
    product = count_pairs(groups, word_ids, (group_count, len(vocabulary))) @ compressed
    character_counts = (product.data, buckets[product.indices], product.indptr)
    return sparse.hstack([word_counts, sparse.csr_array(character_counts, shape)], format="csr")
