"""The weighted terms by which the passages that bear on a question are found."""

import re
from collections import Counter
from collections.abc import Sequence, Set
from itertools import chain

from chartfuse.agents.client import LanguageModelClient
from chartfuse.agents.evidence.lexicon import NEGATION_WORDS, Token, is_specific, tokenize_span
from chartfuse.agents.extraction.cues import UNIT_NAMES
from chartfuse.agents.extraction.prompts import build_chat, get_prompt
from chartfuse.agents.extraction.statements import mentions_family
from chartfuse.cohort.question import QuestionSettings

_MAX_SYNONYM_TOKENS = 16
_MINOR_WEIGHT, _MAX_SYNONYM_WEIGHT, _MAIN_WEIGHT = 0.4, 1.3, 1.5
_RARE_WORD_LENGTH = 10
_CODE = re.compile(r"[a-z]+(\d+)")
"""A class such as "T2". The same codes label specimens and vertebrae."""
_ROMAN_NUMERALS = {
    numeral: float(value) for value, numeral in enumerate(["i", "ii", "iii", "iv", "v", "vi"], 1)
}
_MISREAD_ROMAN_NUMERAL = re.compile("[1il]{2,3}")
"""OCR confuses I, l and 1."""
_MAX_NUMERAL_DISTANCE = 4


def generate_synonyms(
    questions: Sequence[QuestionSettings], client: LanguageModelClient
) -> list[tuple[str, ...]]:
    """Return, for each of `questions`, other words for its answers, written by `client`."""
    messages = [
        [f"{settings.question} {answer}".strip() for answer in _list_answers(settings)]
        for settings in questions
    ]
    prompt = get_prompt("synonyms")
    chats = [build_chat(prompt, message) for group in messages for message in group]
    replies = iter(client.generate("extraction", chats, _MAX_SYNONYM_TOKENS))
    return [tuple(next(replies).text for _ in group) for group in messages]


def _list_answers(settings: QuestionSettings) -> Sequence[str]:
    if settings.kind == "number":
        return [settings.unit or ""]
    return ["Yes"] if settings.yes_no_classes else settings.classes


def tokenize_text(text: str) -> list[Token]:
    """Return the tokens of `text`."""
    return tokenize_span(text, 0, len(text))


def read_numeral(token: Token) -> float | None:
    """Return the number that `token` writes in digits, in a word or as a Roman numeral."""
    return token.number if token.number is not None else _ROMAN_NUMERALS.get(token.word)


class Query:
    """The terms of the question `settings` and of its `synonyms`.

    No weight depends on a chart, so neither does one chart's excerpt on another.
    """

    def __init__(self, settings: QuestionSettings, synonyms: Sequence[str]) -> None:
        self.settings = settings
        question = [token for token in tokenize_text(settings.question) if token.term]
        has_classes = settings.kind == "class" and not settings.yes_no_classes
        self.classes = [tokenize_text(name) for name in settings.classes] if has_classes else []
        self.is_about_family = mentions_family(question)
        self.is_negated = any(token.word in NEGATION_WORDS["cues"] for token in question)
        self.keyword_terms = _collect_terms(tokenize_text(" ".join(settings.keywords)))
        self.topic_terms = _collect_terms([*filter(is_specific, question)] or question)
        """The terms of the question that name its subject."""
        synonym_tokens = [*map(tokenize_text, synonyms)]
        counts = Counter(term for tokens in synonym_tokens for term in _collect_terms(tokens))
        question_terms = _collect_terms(question)
        top_count = max((counts[term] for term in question_terms), default=0)
        self.main_terms = {term for term in question_terms if counts[term] == top_count}
        """The terms of the question that the most synonyms repeat."""
        class_tokens = [token for name in self.classes for token in name]
        self._codes = {token.term for token in class_tokens if _CODE.fullmatch(token.word)}
        class_terms = _collect_terms(class_tokens) - self._codes
        self.own_terms = question_terms | class_terms | self.keyword_terms
        """The terms that the user wrote."""
        # Without a corpus, the length of a word is the best estimate of its rarity.
        distinctive = {
            token.term: min(len(token.word) / _RARE_WORD_LENGTH, _MAX_SYNONYM_WEIGHT)
            for token in chain(*synonym_tokens)
            if counts[token.term] == 1 and token.term not in self.own_terms | self._codes
        }
        self.synonym_terms = {term for term, weight in distinctive.items() if weight >= 1}
        """The rare terms that were generated for only one answer."""
        self.weights = (
            dict.fromkeys([*counts, *question_terms, *self._codes], _MINOR_WEIGHT)
            | distinctive
            | dict.fromkeys(class_terms, 1.0)
            | dict.fromkeys(self.main_terms | self.keyword_terms, _MAIN_WEIGHT)
        )
        numerals = [_read_class_numeral(name) for name in self.classes]
        is_ordinal = None not in numerals and len(set(numerals)) == len(numerals)
        self._numerals = numerals if is_ordinal else []

    def find_topic_terms(self, terms: Set[str]) -> set[str]:
        """Return the topic terms that start one of `terms`, since a short stem may be extended."""
        return {topic for topic in self.topic_terms if any(x.startswith(topic) for x in terms)}

    def is_mentioned_by(self, terms: set[str]) -> bool:
        """Return whether `terms` have a main term, a keyword, or a synonym of only one class."""
        return not terms.isdisjoint(self.main_terms | self.keyword_terms | self.synonym_terms)

    def find_named_classes(self, tokens: Sequence[Token]) -> dict[int, int]:
        """Return, by index in `tokens`, the index of the class that is named there.

        A numeral after the main term also names a numbered class: "class 2" names "NYHA II".
        """
        words = [token.term or token.word for token in tokens]
        named: dict[int, int] = {}
        has_main_term = not self.main_terms.isdisjoint(words)
        for class_index, name in sorted(enumerate(self.classes), key=lambda item: len(item[1])):
            if any(x.term and (has_main_term or x.term not in self._codes) for x in name):
                expected = [token.term or token.word for token in name]
                starts = (index for index, word in enumerate(words) if word == expected[0])
                named |= {x: class_index for x in starts if words[x : x + len(name)] == expected}
        for index, token in enumerate(tokens if self._numerals else ()):
            if token.term in self.main_terms:
                numeral = self._read_next_numeral(tokens[index + 1 :])
                if numeral in self._numerals:
                    named[index] = self._numerals.index(numeral)
        return named

    def _read_next_numeral(self, tokens: Sequence[Token]) -> float | None:
        """Return the first numeral near the start of `tokens`, unless it has a unit."""
        for index, token in enumerate(tokens[:_MAX_NUMERAL_DISTANCE]):
            numeral = read_numeral(token)
            if numeral not in self._numerals and _MISREAD_ROMAN_NUMERAL.fullmatch(token.word):
                numeral = len(token.word)
            if numeral is not None:
                has_unit = any(other.word in UNIT_NAMES for other in tokens[index + 1 : index + 2])
                return None if has_unit else numeral
            if token.word == "," or (token.term and token.term not in self.own_terms):
                break
        return None


def _collect_terms(tokens: Sequence[Token]) -> set[str]:
    """Return the terms of `tokens`, other than numerals."""
    return {token.term for token in tokens if token.term and read_numeral(token) is None}


def _read_class_numeral(name: Sequence[Token]) -> float | None:
    """Return the numeral that ends the class `name`, as in "T2" or "class IV"."""
    if not name:
        return None
    digits = _CODE.fullmatch(name[-1].word)
    return float(digits[1]) if digits else read_numeral(name[-1])
