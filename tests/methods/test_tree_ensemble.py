import lightgbm
import numpy as np
import pytest

from chartfuse.methods.heads.tree_ensemble import parse_trees


@pytest.mark.parametrize(
    "parameters",
    [
        {"objective": "binary"},
        {"objective": "multiclass", "num_class": 3, "extra_trees": True},
        {"objective": "regression", "min_data_in_leaf": 400},  # Its only tree is one leaf.
    ],
)
def test_the_scores_equal_those_of_lightgbm(parameters):
    generator = np.random.default_rng(0)
    features = generator.normal(size=(500, 6)).round(1).astype(np.float32)
    features *= generator.random(features.shape) < 0.6
    y = (features[:, :2] + generator.normal(size=(500, 2)) > 0).sum(axis=1)
    y = y.clip(0, parameters.get("num_class", 2) - 1)
    booster = lightgbm.train(parameters | {"verbosity": -1}, lightgbm.Dataset(features, y), 20)
    expected = booster.predict(features, raw_score=True).reshape(500, -1)
    assert np.array_equal(parse_trees(booster.model_to_string()).predict(features), expected)
