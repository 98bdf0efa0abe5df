"""Canonical spellings. Two names, categories or codes are the same if they normalize alike."""

import re
import unicodedata
from functools import lru_cache

_CACHE_SIZE = 200_000
_SYNONYMS = {
    spelling: word
    for word, spellings in {
        "male": "man masculine masculin homme mannlich masculino",
        "female": "woman feminine feminin femme weiblich femenino feminino",
        "yes": "true oui",
        "no": "false non",
        "positive": "pos positif",
        "negative": "neg negatif",
    }.items()
    for spelling in spellings.split()
}
_ABBREVIATIONS = (
    {"m": "male", "h": "male", "f": "female", "w": "female"},
    {"y": "yes", "n": "no"},
    {"+": "positive", "-": "negative"},
)
_MAX_OTHER_CATEGORIES = 3
_CODE_SYSTEM_PATTERNS = {
    "icd10pcs": "icd10pcs",
    "icd10|cim10": "icd10",
    "icd9|cim9": "icd9",
    "snomed|sct": "snomed",
    "loinc": "loinc",
    "rxnorm": "rxnorm",
}
CODE_SYSTEMS = frozenset(_CODE_SYSTEM_PATTERNS.values())


@lru_cache(maxsize=_CACHE_SIZE)
def normalize_name(name: str) -> str:
    """Return `name` without letter case, accents, spaces and separating punctuation.

    Signs and the punctuation inside numbers remain: "A+" is not "A-", and "1.5" is not "15".
    """
    text = re.sub("[\u0300-\u0337]", "", unicodedata.normalize("NFKD", name).casefold())
    text = re.sub(r"[−–—]", "-", text).replace("≤", "<=").replace("≥", ">=")
    text = re.sub(r"(?<=[^\W\d])(?:-| - )(?=\w)|(?<=\w)(?:-| - )(?=[^\W\d])", "", text)
    return re.sub(r"[\s_;()\[\]'’\"]|(?<!\d)[,:]|[.,:](?!\d)", "", text) or text


def normalize_category(category: str) -> str:
    """Return `normalize_name(category)`, with one word for synonyms: "neg" is "negative"."""
    name = normalize_name(category)
    return _SYNONYMS.get(name, name)


def find_abbreviations(categories: set[str]) -> dict[str, str]:
    """Return the abbreviations that are unambiguous among the normalized `categories`.

    "m" is "male" beside "f" or "female", but not beside "s" and "l".
    """
    abbreviations: dict[str, str] = {}
    for group in _ABBREVIATIONS:
        expanded, words = {group.get(name, name) for name in categories}, set(group.values())
        if words & categories or (
            words <= expanded and len(expanded - words) <= _MAX_OTHER_CATEGORIES
        ):
            abbreviations |= group
    return abbreviations


@lru_cache(maxsize=_CACHE_SIZE)
def normalize_code(code: str) -> str:
    """Return `code` in upper case, without spaces and without the dot of an ICD diagnosis."""
    text = re.sub(r"\s", "", unicodedata.normalize("NFKC", code).upper())
    text = re.sub(r"^(\d{5,})\.0$", r"\1", text)  # a numeric code that passed through a float
    return re.sub(r"^([A-Z]\d[\dA-Z]|E?\d{3})\.(?=[\dA-Z]*$)", r"\1", text)


def normalize_code_kind(kind: str) -> str:
    """Return one name for a code system: "ICD-10", "icd10cm" and its FHIR URL give "icd10"."""
    text = re.sub(r"[\W_]", "", kind.casefold())
    system = r"(?:https?\w*?)?(?:{})(?:cm|gm|am|ca|ct|org|infosct)?"
    systems = (
        name
        for pattern, name in _CODE_SYSTEM_PATTERNS.items()
        if re.fullmatch(system.format(pattern), text)
    )
    return next(systems, text)
