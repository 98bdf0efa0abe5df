"""The probabilities of replies of several tokens, from the logits where the replies diverge."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

type TokenIds = tuple[int, ...]


class OptionTree:
    """A prefix tree of `options`, which are distinct lists of token IDs, each ended by `stop_id`.

    `branches` maps each prefix at which options diverge to the tokens that can follow it. Options
    with different first tokens have one branch, the empty prefix.
    """

    def __init__(self, options: Sequence[Sequence[int]], stop_id: int) -> None:
        self._options = [(*ids, stop_id) for ids in options]
        next_tokens: dict[TokenIds, set[int]] = defaultdict(set)
        for ids in self._options:
            for length, token in enumerate(ids):
                next_tokens[ids[:length]].add(token)
        self.branches = {
            prefix: sorted(tokens) for prefix, tokens in next_tokens.items() if len(tokens) > 1
        }

    def compute_probabilities(self, logits: Mapping[TokenIds, np.ndarray]) -> np.ndarray:
        """Return each option's probability if decoding is constrained to the options.

        `logits` has, for each prefix of `branches`, the logits of its tokens.
        """
        log_probabilities = np.zeros(len(self._options))
        for prefix, tokens in self.branches.items():
            normalized = logits[prefix] - np.logaddexp.reduce(logits[prefix])
            for index, ids in enumerate(self._options):
                if ids[: len(prefix)] == prefix:
                    log_probabilities[index] += normalized[tokens.index(ids[len(prefix)])]
        return np.exp(log_probabilities)
