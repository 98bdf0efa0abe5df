"""Tokenizes text into numbers and terms that are robust to rewording, using lexicon.toml."""

import functools
import re
import tomllib
import unicodedata
from dataclasses import dataclass
from importlib import resources

_LEXICON = tomllib.loads(resources.files(__package__).joinpath("lexicon.toml").read_text("utf-8"))
_TOKEN = re.compile(
    r"(?P<number>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+|,\d{1,2}(?![\d,]))?|(?<![\w.])\.\d+)"
    r"|(?<=n)['’]t\b|(?i:\b[a-z]+ty-(?:one|two|three|four|five|six|seven|eight|nine)\b)"
    r"|[Xx]-[Rr][Aa][Yy][Ss]?|(?<=\d)[x×](?=\d)|[^\W\d_][^\W_]*|[,;:()]"
)
_NUMBER_WORDS = {
    word: float(value)
    for words in (
        "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
        "fifteen sixteen seventeen eighteen nineteen twenty",
        "_ _ deux trois quatre cinq _ sept huit neuf dix onze douze",
    )
    for value, word in enumerate(words.split())
}
_NUMBER_WORDS |= {
    tens + ones: 10.0 * tens_value + ones_value
    for tens_value, tens in enumerate(_LEXICON["tens"].split(), start=2)
    for ones_value, ones in enumerate(["", *list(_NUMBER_WORDS)[1:10]])
}
# Many unrelated words have these prefixes, so their stems are longer.
_PREFIX = re.compile(
    "hyper|hypo|intra|extra|inter|peri|poly|anti|para|trans"
    "|cardi|hepat|lymph|thromb|pneumo|hem|gastr|neur"
)
_SUFFIX = re.compile(r"(?<=...)(ing|ies|ed|es|ly|[aeyi]s?|(?<!s)s)$")
_STEM_LENGTH = 5
_GENERAL_SUFFIXES = ("ly", "able", "ible", "ed", "ee")
"""Adverbs, and participles in English and French. Those that state an event are findings."""
_MIN_SPECIFIC_LENGTH = 4
"""Shorter words are mostly abbreviations, which the source may spell out."""


@dataclass(frozen=True, slots=True)
class Token:
    """A word, number or punctuation mark, from `start` to `end` in a text."""

    start: int
    end: int
    word: str
    """The text in lowercase, without accents."""
    term: str = ""
    """The stem that its synonyms share. It is empty for stop words, punctuation and numbers."""
    number: float | None = None


def tokenize_span(text: str, start: int, end: int) -> list[Token]:
    """Return the tokens of `text[start:end]`. An abbreviation can expand to several tokens."""
    tokens = []
    for match in _TOKEN.finditer(text, start, end):
        if digits := match["number"]:
            number = re.sub(r",(?=\d{3})", "", digits).replace(",", ".")
            tokens.append(Token(*match.span(), number, number=float(number)))
        else:
            tokens += [Token(match.start(), match.end(), *part) for part in _analyze_word(match[0])]
    return tokens


def get_term(word: str) -> str:
    """Return the stem of the lowercase `word`, or that of its canonical synonym."""
    return (
        _SYNONYM_TERMS.get(word) or _SYNONYM_TERMS.get(word.removesuffix("s")) or _stem_word(word)
    )


def is_finding(word: str) -> bool:
    """Return whether the lowercase `word` names a clinical finding."""
    return word.endswith(_FINDING_SUFFIXES) or word.removesuffix("s") in _FINDINGS


def is_specific(token: Token) -> bool:
    """Return whether the term `token` could state a fact alone, unlike a unit or a general word."""
    return not (
        len(token.word) < _MIN_SPECIFIC_LENGTH
        or token.word.endswith(_GENERAL_SUFFIXES)
        or token.term in UNITS
        or token.term in OPPOSITES
        or _strip_inflection(token.word) in _GENERAL_WORDS
    )


def states_fact(token: Token) -> bool:
    """Return whether the term `token` is specific, a finding, or a qualifier such as "severe"."""
    is_qualifier = token.term in OPPOSITES or token.term in _QUALIFIERS
    is_negation = token.word in NEGATION_WORDS["cues"]
    return not is_negation and (is_qualifier or is_finding(token.word) or is_specific(token))


@functools.lru_cache(maxsize=100_000)
def _analyze_word(text: str) -> list[tuple[str, str, float | None]]:
    """Return the `word`, `term` and `number` of each token that `text` expands to."""
    decomposed = unicodedata.normalize("NFKD", text.casefold().replace("œ", "oe"))
    word = "".join(letter for letter in decomposed if not unicodedata.combining(letter))
    word = "not" if word in ("'t", "’t") else word.replace("-", "")
    if word in _NUMBER_WORDS:
        return [(word, "", _NUMBER_WORDS[word])]
    return [
        (part, get_term(part) if len(part) > 1 and part not in _STOP_WORDS else "", None)
        for part in _LEXICON["abbreviations"].get(word, word).split()
    ]


def _strip_inflection(word: str) -> str:
    return re.sub(r"(.)\1$", r"\1", _SUFFIX.sub("", word))


def _stem_word(word: str) -> str:
    if not word.isalpha():
        return word
    word = _SUFFIX.sub("", word.replace("ae", "e").replace("oe", "e"))
    prefix = _PREFIX.match(word)
    return word[: prefix.end() + 3 if prefix else _STEM_LENGTH]


_SYNONYM_TERMS = {
    word: _stem_word(synonyms[0])
    for synonyms in map(str.split, _LEXICON["synonyms"].strip().splitlines())
    for word in synonyms
}
_FINDING_SUFFIXES = tuple(_LEXICON["findings"]["suffixes"].split())
_FINDINGS = frozenset(_LEXICON["findings"]["words"].split())
_STOP_WORDS = frozenset(_LEXICON["stop_words"].split())
_GENERAL_WORDS = frozenset(map(_strip_inflection, _LEXICON["general_words"].split()))
_QUALIFIERS = frozenset(map(get_term, _LEXICON["qualifiers"].split()))
UNITS = frozenset(map(get_term, _LEXICON["units"].split()))
NEGATION_WORDS = {
    name: frozenset(words.split() if isinstance(words, str) else words)
    for name, words in _LEXICON["negation"].items()
}
OPPOSITES = {
    get_term(word): frozenset(map(get_term, antonyms.split()))
    for word, antonyms in _LEXICON["opposites"].items()
}
