"""Recognition of a served model's weights by its answers to fixed probes.

A server's arithmetic depends on its batch, so fingerprints are compared with a tolerance and never
hashed. A fingerprint is JSON: for each probe, the log probabilities of the likeliest first tokens.
"""

import json
from collections.abc import Iterable
from statistics import fmean, median

PROBES = (
    "Name any animal.",
    "Write the first line of a poem.",
    "Invent a name for a hospital ward.",
    "Which laboratory test would you order first?",
    "Complete this note: The patient was admitted with",
)
TOKEN_COUNT = 10
_COMPARED_TOKEN_COUNT = 5
_MAX_DISTANCE = 0.3
"""In nats. Rounding to bfloat16 moves a logit between 16 and 32 by up to 0.06."""


def encode_fingerprint(answers: Iterable[dict[str, float]]) -> str:
    """Return the fingerprint of a model with `answers`: log probabilities by token, per probe."""
    return json.dumps(
        [{token: round(logprob, 2) for token, logprob in answer.items()} for answer in answers]
    )


def is_same_model(expected: str, actual: str) -> bool:
    """Return whether the fingerprints `expected` and `actual` agree on most probes."""
    return median(map(_compute_distance, json.loads(expected), json.loads(actual))) <= _MAX_DISTANCE


def _compute_distance(expected: dict[str, float], actual: dict[str, float]) -> float:
    """Return the mean difference over the likeliest tokens of `expected`; 1 for a missing token."""
    tokens = sorted(expected, key=expected.__getitem__)[-_COMPARED_TOKEN_COUNT:]
    return fmean(abs(expected[token] - actual[token]) if token in actual else 1 for token in tokens)
