"""Splits texts into passages that can be compared, finds their negated words, and indexes them.

Negation cues and scopes follow Chapman et al.'s NegEx.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile

from chartfuse.agents.evidence.lexicon import NEGATION_WORDS, UNITS, Token, get_term, tokenize_span
from chartfuse.agents.evidence.sentences import split_sentences

# Text without periods is split too, so that one shared word cannot link a whole page.
_MAX_PASSAGE_TOKENS = 200
_MAX_ACRONYM_LENGTH = 5
_CONTEXT_RADIUS = 3
_CUES = NEGATION_WORDS["cues"]
_VERBS, _TERMINATORS = NEGATION_WORDS["verbs"], NEGATION_WORDS["ends_scope"]


@dataclass(frozen=True, eq=False)
class Passage:
    """The `tokens` of a sentence, from `start` to `end` in the text at index `source`."""

    source: int
    start: int
    end: int
    tokens: list[Token]

    @cached_property
    def terms(self) -> frozenset[str]:
        """The terms of the tokens, other than negation cues."""
        return frozenset(
            token.term for token in self.tokens if token.term and token.word not in _CUES
        )

    @property
    def number_indices(self) -> list[int]:
        """The indices of the tokens that are numbers."""
        return [index for index, token in enumerate(self.tokens) if token.number is not None]

    @cached_property
    def negation_scopes(self) -> list[list[Token]]:
        """The tokens that each negation cue negates."""
        return _find_negation_scopes(self.tokens)

    @cached_property
    def negated(self) -> frozenset[str]:
        """The terms that occur inside a negation scope."""
        return frozenset(token.term for scope in self.negation_scopes for token in scope)

    @cached_property
    def affirmed(self) -> frozenset[str]:
        """The terms that occur outside every negation scope."""
        negated_tokens = {token for scope in self.negation_scopes for token in scope}
        return self.terms & {token.term for token in self.tokens if token not in negated_tokens}

    @cached_property
    def initials(self) -> str:
        """The first letter of each token that has a term."""
        return "".join(token.word[0] for token in self.tokens if token.term)

    @cached_property
    def normal_terms(self) -> frozenset[str]:
        """The terms that are described as normal, which neither affirms nor negates them."""
        normal = get_term("normal")
        indices = [index for index, token in enumerate(self.tokens) if token.term == normal]
        return frozenset(term for index in indices for term in self.get_context(index))

    def get_context(self, index: int) -> dict[str, float]:
        """Return the terms near token `index` in its clause, with weights that fall by distance."""
        weights: dict[str, float] = defaultdict(float)
        for side in (reversed(self.tokens[:index]), self.tokens[index + 1 :]):
            clause = takewhile(lambda token: token.word not in (",", ";", "and"), side)
            terms = islice((token.term for token in clause if token.term), _CONTEXT_RADIUS)
            for distance, term in enumerate(terms, 1):
                weights[term] = max(weights[term], distance**-0.5)
        return weights


def split_passages(text: str, source: int = 0) -> Iterator[Passage]:
    """Yield the passages of `text`, the source at index `source`."""
    for start, end in split_sentences(text):
        tokens = tokenize_span(text, start, end)
        for first in range(0, len(tokens), _MAX_PASSAGE_TOKENS):
            stop = first + _MAX_PASSAGE_TOKENS
            span = (
                tokens[first].start if first else start,
                tokens[stop].start if stop < len(tokens) else end,
            )
            yield Passage(source, *span, tokens[first:stop])


class PassageIndex:
    """The passages of `texts`, indexed by term, with a list of their `numbers`."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._passages = [
            passage for source, text in enumerate(texts) for passage in split_passages(text, source)
        ]
        self._passages_by_term: dict[str, list[Passage]] = defaultdict(list)
        self.numbers: list[tuple[float, Passage, int]] = []
        for passage in self._passages:
            for term in passage.terms:
                self._passages_by_term[term].append(passage)
            for index, token in enumerate(passage.tokens):
                if token.number is not None:
                    self.numbers.append((token.number, passage, index))

    def contains_part(self, term: str) -> bool:
        """Return whether `term` is part of a word, as "umbil" is of "periumbilical"."""
        return term in self._vocabulary

    @cached_property
    def _vocabulary(self) -> str:
        return " ".join({token.word for passage in self._passages for token in passage.tokens})

    def find_passages(self, token: Token, spelling: str) -> list[Passage]:
        """Return the passages with the term of `token`, or else those that expand `spelling`."""
        if token.term in self._passages_by_term:
            return self._passages_by_term[token.term]
        is_acronym = spelling.isupper() and 2 <= len(spelling) <= _MAX_ACRONYM_LENGTH
        if is_acronym and token.term not in UNITS:
            return [passage for passage in self._passages if token.word in passage.initials]
        return []


def _find_negation_scopes(sentence: list[Token]) -> list[list[Token]]:
    """Return, for each negation cue in `sentence`, the terms that it negates."""
    words = ["", *(token.word for token in sentence), ""]
    scopes = []
    for index, (before, word, after) in enumerate(zip(words, words[1:], words[2:], strict=False)):
        if (
            word not in _CUES
            or {f"{before} {word}", f"{word} {after}"} & NEGATION_WORDS["not_negations"]
        ):
            continue
        is_modifier = word in ("without", "sans") or before == "with"
        following = _filter_terms(_scan_forward(sentence[index + 1 :], is_modifier))
        if word in ("non", "unable") or f"{before} {word}" == "could not":
            scopes.append(following[:1])
        elif (
            word in ("absent", "free")
            and before not in _VERBS
            and _starts_with_term(sentence[index + 1 :])
        ):
            scopes.append(list(takewhile(lambda token: token.term, sentence[index + 1 :])))
        elif not following or _is_backward_cue(before, word, after):
            scopes.append(_filter_terms(_scan_backward(sentence[:index])))
        elif before in _VERBS and word == "not" and after.endswith("ed"):
            scopes.append(_filter_terms(_scan_backward(sentence[:index])) + following)
        else:
            scopes.append(following)
    return [scope for scope in scopes if scope]


def _starts_with_term(tokens: list[Token]) -> bool:
    return bool(tokens and tokens[0].term)


def _is_backward_cue(before: str, word: str, after: str) -> bool:
    if word in ("excluded", "ruled"):
        return before in _VERBS
    if word == "negative" and before not in _VERBS and after.isalpha():
        return False
    return word in NEGATION_WORDS["backward"] and after not in ("for", "of")


def _filter_terms(tokens: Iterable[Token]) -> list[Token]:
    return [token for token in tokens if token.term and token.word not in _CUES]


def _scan_forward(tokens: list[Token], is_modifier: bool) -> Iterable[Token]:
    """Yield `tokens` up to the end of the scope.

    A modifier ("without cough") ends at a comma, unless it starts a list of alternatives.
    """
    previous, has_term = "", False
    terminators = _TERMINATORS | {")"} | (_VERBS if is_modifier else set())
    if is_modifier and not any(token.word in ("or", "nor", "ni", "ou") for token in tokens):
        terminators |= {","}
    for token in tokens:
        starts_clause = (
            previous in (",", "and", "et") and token.word in NEGATION_WORDS["new_clause"]
        )
        starts_statement = (
            token.word in NEGATION_WORDS["next_statement"]
            and previous not in NEGATION_WORDS["takes_with"]
        )
        if token.word in terminators or starts_clause or (has_term and starts_statement):
            return
        yield token
        previous, has_term = token.word, has_term or bool(token.term)


def _scan_backward(tokens: list[Token]) -> Iterable[Token]:
    """Yield the subject at the end of `tokens`, in reverse, up to an earlier clause's verb."""
    has_term = False
    for token in reversed(tokens):
        if token.word in NEGATION_WORDS["relative_pronouns"]:
            return
        if has_term and (token.word in _TERMINATORS or token.word in _VERBS or token.word == "("):
            return
        yield token
        has_term = has_term or bool(token.term)
