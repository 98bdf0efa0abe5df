import pickle

import numpy as np
import polars as pl
import pytest
from scipy import sparse

from chartfuse import Cohort
from chartfuse.features.union import create_block_union
from chartfuse.run_context import RunContext

TABLE = pl.DataFrame({"age": range(20, 80, 2), "note": ["chest pain", "no fever"] * 15})
COHORT = Cohort(TABLE, features="age", text="note")
UNION = create_block_union(["structured", "ngrams"], "en", balanced=True)


@pytest.fixture(scope="module")
def inputs():
    return UNION.prepare(COHORT, RunContext())


@pytest.fixture(scope="module")
def fitted(inputs):
    return UNION.fit(inputs, np.arange(len(COHORT)))


def test_fit_returns_a_new_union(fitted):
    assert (list(UNION.states), list(fitted.states)) == ([], ["structured", "ngrams"])


def test_states_use_the_keys_of_saved_models(fitted):
    stored = fitted.to_stored()
    assert list(stored["structured"]) == ["columns", "centre", "spread", "ramps", "shrink"]
    assert list(stored["structured"]["columns"]) == ["source", "detail", "number"]
    assert list(stored["ngrams"]) == ["buckets", "rarity"]


def test_a_restored_or_unpickled_union_gives_the_same_matrices(fitted, inputs):
    expected = sparse.hstack(fitted.transform(inputs)).toarray()
    for copy in (UNION.restore(fitted.to_stored()), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(sparse.hstack(copy.transform(inputs)).toarray(), expected)


def test_the_contributions_of_a_block_sum_to_the_effects_of_its_columns(fitted, inputs):
    contributions = fitted.compute_contributions(
        COHORT.take([0]), RunContext(), lambda matrices: sparse.hstack(matrices).toarray()[0]
    )
    assert [sorted(by_name) for by_name in contributions.values()] == [["age"], ["chest", "pain"]]
    for by_name, matrix in zip(contributions.values(), fitted.transform(inputs), strict=True):
        assert sum(by_name.values()) == pytest.approx(matrix[[0]].sum(), rel=1e-5)


def test_vector_blocks_of_one_modality_have_less_weight_each():
    union = create_block_union(["ngrams", "words", "document", "image"], "en", balanced=True)
    assert union.weights == {"words": 0.8 / 2**0.25, "document": 0.8 / 2**0.25, "image": 0.8}
