"""Units of measure: one spelling for each, and conversion between them with Pint."""

import re
import unicodedata
from functools import cache, lru_cache
from typing import Any, NamedTuple

_PREFIXES = {"": "", "k": "kilo", "d": "deci", "c": "centi", "m": "milli", "u": "micro"}
_PREFIXES |= {"n": "nano", "p": "pico", "f": "femto"}
_METRIC_UNITS = {"g": "gram", "l": "liter", "mol": "mole", "eq": "equivalent", "m": "meter"}
_METRIC_UNITS |= {"iu": "enzyme_unit", "kat": "katal", "pa": "pascal", "osm": "osmole"}
_SYNONYMS = {
    "year": "y yr yrs years yo y/o y.o yearsold yearold yrsold an ans jahre",
    "month": "mo mos mth mths months mois",
    "week": "wk wks weeks semaines",
    "day": "d days j jour jours",
    "hour": "h hr hrs hours heures",
    "minute": "min mins minutes",
    "second": "s sec secs seconds",
    "millisecond": "ms msec",
    "degC": "c °c degc cel celsius °celsius degreesc degreec degreescelsius",
    "degF": "f °f degf fahrenheit °fahrenheit degreesf degreef degreesfahrenheit",
    "pound": "lb lbs lb_av pounds",
    "ounce": "oz oz_av ounces",
    "stone": "stones",
    "inch": 'in in_i inches "',
    "foot": "ft ft_i feet",
    "kilogram": "kgs kilo kilos",
    "milliliter": "cc",
    "microliter": "mm3 mm^3 cumm",
    "meter**2": "m2 m^2",
    "mmHg": "mmhg torr",
    "cmH2O": "cmh2o",
    "percent": "% pct",
    "enzyme_unit": "u ui unit units",
    "millienzyme_unit": "mu mui",
    "microenzyme_unit": "uu uui",
    "1": "# cells beats breaths insp",
    "1/minute": "bpm",
    "1e3": "thou thousand",
    "1e6": "mil million",
    "USD": "$ usd",
    "EUR": "€ eur",
    "GBP": "£ gbp",
}
_TERMS = {
    spelling: prefix_name + name
    for symbol, name in _METRIC_UNITS.items()
    for prefix, prefix_name in _PREFIXES.items()
    for spelling in (prefix + symbol, prefix_name + name, prefix_name + name + "s")
} | {
    spelling: name
    for name, spellings in _SYNONYMS.items()
    for spelling in (name.lower(), *spellings.split())
}
_REWRITES = [
    (r"\{[^}]*\}|[\s\[\]]|\.$", ""),  # UCUM annotations and brackets
    ("μ|mc(?=g|l|mol)", "u"),
    (r"^k(?=/(?:ul|mm3|cumm))", "10^3"),
    (r"^m(?=/(?:ul|mm3|cumm))", "10^6"),
    (r"^[x×*]?10(?:\^|\*\*?|e)?(3|6|9|12)(?=/)", r"1e\1"),
    (r"^(?=/)", "1"),
    (r"^a$", "year"),
]


class Conversion(NamedTuple):
    """The affine map `value * factor + offset`."""

    factor: float = 1.0
    offset: float = 0.0


@lru_cache(maxsize=4096)
def normalize_unit(unit: str) -> str:
    """Return one spelling for all ways to write `unit`: "µmol/L" and "UMOL/l" give the same."""
    text = unicodedata.normalize("NFKC", unit.replace("º", "°"))
    text = re.sub(r"^([mμunp])M$", r"\1mol/l", text).casefold()  # mM is molar, but mm is a length
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return _TERMS.get(text) or "/".join(_TERMS.get(term, term) for term in text.split("/"))


def is_known_unit(unit: str) -> bool:
    """Return whether every term of `unit` is a unit that this module defines."""
    terms = normalize_unit(unit).split("/")
    return all(
        term in _SYNONYMS or term in _TERMS or re.fullmatch(r"1e\d+", term) for term in terms
    )


@lru_cache(maxsize=4096)
def find_conversion(
    source: str, target: str, molar_mass: float | None = None, valence: int | None = None
) -> Conversion | None:
    """Return the conversion from the unit `source` to `target`, or None if there is none.

    `molar_mass` (g/mol) relates masses to moles, and `valence` relates equivalents to moles.
    """
    names = normalize_unit(source), normalize_unit(target)
    if names[0] == names[1]:
        return Conversion()
    # Pint reduces mg/g, mmol/mol and % to one dimension, but they are different quantities.
    if not (is_known_unit(source) and is_known_unit(target)) or "percent" in names:
        return None
    registry = _load_registry()
    if {*names} == {"degC", "degF"}:
        offset, unit_value = (registry.Quantity(value, names[0]).m_as(names[1]) for value in (0, 1))
        return Conversion(unit_value - offset, offset)
    if any("deg" in name for name in names):
        return None
    ratio = registry.Quantity(f"1.0 * ({names[0]}) / ({names[1]})")
    for dimension, unit, per_mole in (
        ("[mass]", "gram", molar_mass),
        ("[eq]", "equivalent", valence),
    ):
        if per_mole and (exponent := ratio.dimensionality.get(dimension)):
            ratio = ratio / registry.Quantity(per_mole, f"{unit} / mole") ** exponent
    return Conversion(float(ratio.m_as(""))) if ratio.dimensionless else None


@cache
def _load_registry() -> Any:
    import pint

    registry: Any = pint.UnitRegistry()
    for name, dimension in (("equivalent", "eq"), ("osmole", "osm")):
        registry.define(f"{name} = [{dimension}]")
    for currency in ("USD", "EUR", "GBP"):
        registry.define(f"{currency} = [{currency}]")
    return registry
