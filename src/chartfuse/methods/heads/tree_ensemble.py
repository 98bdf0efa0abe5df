"""Scoring a few rows with LightGBM's saved trees, since importing LightGBM takes far longer."""

import functools
import re
from typing import NamedTuple

import numpy as np


class TreeEnsemble(NamedTuple):
    """The nodes of all trees, in one array for each property. A leaf is its own child."""

    roots: np.ndarray
    """Rounds by raw scores."""
    features: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    """Nodes by two: the child for a value of at most the threshold, and the other."""
    values: np.ndarray

    def predict(self, rows: np.ndarray) -> np.ndarray:
        """Return the raw scores of the dense `rows`, which have no NaN, as LightGBM sums them."""
        nodes = np.broadcast_to(self.roots, (len(rows), *self.roots.shape))
        row_indices = np.arange(len(rows))[:, None, None]
        while True:
            is_greater = rows[row_indices, self.features[nodes]] > self.thresholds[nodes]
            nodes, parents = self.children[nodes, is_greater.view(np.uint8)], nodes
            if np.array_equal(nodes, parents):
                return self.values[nodes].cumsum(axis=1)[:, -1]


@functools.lru_cache(maxsize=16)
def parse_trees(model_text: str) -> TreeEnsemble:
    """Return the trees of `model_text`, from `Booster.model_to_string`, with numeric splits."""

    def read_lists(key: str, dtype: type) -> list[np.ndarray]:
        lines = re.findall(rf"\n{key}=(.*)", model_text)
        return [np.array(line.split(), dtype) for line in lines]

    leaves, features = read_lists("leaf_value", float), read_lists("split_feature", int)
    sides = zip(read_lists("left_child", int), read_lists("right_child", int), strict=True)
    # Each tree has its splits and then its leaves, which the text numbers -1, -2 and so on.
    sizes = np.array([2 * len(values) - 1 for values in leaves])
    roots, is_leaf = np.cumsum(sizes) - sizes, np.ones(sizes.sum(), dtype=bool)
    children = np.repeat(np.arange(len(is_leaf))[:, None], 2, axis=1)
    for root, pair in zip(roots, map(np.column_stack, sides), strict=True):
        is_leaf[root : root + len(pair)] = False
        children[root : root + len(pair)] = root + np.where(pair < 0, len(pair) + ~pair, pair)

    def scatter(arrays: list[np.ndarray], mask: np.ndarray) -> np.ndarray:
        nodes = np.zeros(len(mask), arrays[0].dtype)
        nodes[mask] = np.concatenate(arrays)
        return nodes

    (width,) = read_lists("num_tree_per_iteration", int)[0]
    return TreeEnsemble(
        roots.reshape(-1, width),
        scatter(features, ~is_leaf),
        scatter(read_lists("threshold", float), ~is_leaf),
        children,
        scatter(leaves, is_leaf),
    )
