"""Facts about common analytes and vital signs: molar masses, usual units and possible values."""

import math
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from chartfuse.parsing.units import Conversion, find_conversion, is_known_unit

type Interval = tuple[float, float]


class Analyte(NamedTuple):
    """The reference data of an analyte. The defaults stand for an unknown analyte."""

    units: tuple[str, ...] = ()
    """The units in common use. The intervals are in the first."""
    typical: Interval | None = None
    """The interval that contains the median of a cohort."""
    possible: Interval | None = None
    """The interval that contains the value of any living patient."""
    molar_mass: float | None = None
    valence: int | None = None

    def find_conversion(self, source: str, target: str) -> Conversion | None:
        """Return the conversion of this analyte from the unit `source` to `target`, or None."""
        return find_conversion(source, target, self.molar_mass, self.valence)

    def convert_interval(self, interval: Interval | None, unit: str) -> Interval | None:
        """Return `interval`, one of this analyte's own, in `unit`; None if it does not convert."""
        conversion = self.find_conversion(self.units[0], unit) if self.units else None
        if interval is None or conversion is None:
            return None
        low, high = (limit * conversion.factor + conversion.offset for limit in interval)
        return low, high

    def is_typical(self, median: float, unit: str) -> bool:
        """Return whether a cohort can have this `median` in `unit`."""
        interval = self.convert_interval(self.typical, unit)
        return interval is not None and interval[0] <= median <= interval[1]

    def infer_unit(self, median: float) -> str | None:
        """Return the first of `units` in which `median` is typical, or None."""
        return next((unit for unit in self.units if self.is_typical(median, unit)), None)


TEMPERATURE = Analyte(("°C", "°F"), (35, 40), (12, 47))
UNBOUNDED = Analyte(possible=(0, math.inf))
"""A marker that disease raises by orders of magnitude."""
_MILLIMOLAR, _MICROMOLAR = ("mg/dL", "mmol/L"), ("mg/dL", "umol/L")
_ELECTROLYTE, _COUNT = ("mmol/L",), ("10^9/L", "/uL")
_ANALYTES = {
    "age": Analyte(("year",), (1, 100), (0, 125)),
    "temperature temp tempc tempf": TEMPERATURE,
    "weight wt poids": Analyte(("kg", "lb"), (45, 115), (0.2, 650)),
    "height taille": Analyte(("cm", "m", "in"), (140, 190), (20, 275)),
    "heartrate hr pulse pulserate": Analyte(("/min",), (50, 170), (0, 400)),
    "respiratoryrate resprate rr": Analyte(("/min",), (10, 60), (0, 200)),
    "systolic systolicbp systolicpressure sbp": Analyte(("mmHg",), (60, 180), (20, 400)),
    "spo2 sao2 o2sat oxygensaturation": Analyte(("%",), (80, 100), (5, 150)),
    "creatinine creat cr scr": Analyte(_MICROMOLAR, (0.3, 10), (0.05, 35), 113.12),
    "glucose glu glycemie sugar": Analyte(_MILLIMOLAR, (60, 400), (10, 2700), 180.16),
    "lactate lacticacid lactates lac": Analyte(("mmol/L", "mg/dL"), (0.5, 7), (0, 50), 90.08, 1),
    "bilirubin bili tbili bilirubine": Analyte(_MICROMOLAR, (0.2, 4), (0, 90), 584.66),
    "bun ureanitrogen": Analyte(_MILLIMOLAR, (10, 80), (0, 400), 28.014),
    "urea uree": Analyte(molar_mass=60.06),
    "hemoglobin haemoglobin hemoglobine hgb hb": Analyte(
        ("g/dL", "g/L"), (7, 19), (1, 27), 16114.5
    ),
    "albumin albumine alb": Analyte(("g/dL", "g/L"), (2, 5), (0.3, 10), 66500),
    "sodium na": Analyte(_ELECTROLYTE, (125, 150), (85, 260), 22.99, 1),
    "potassium k": Analyte(_ELECTROLYTE, (3, 6), (0.5, 15), 39.098, 1),
    "chloride cl": Analyte(_ELECTROLYTE, (90, 115), (40, 200), 35.45, 1),
    "bicarbonate bicarb hco3 co2": Analyte(_ELECTROLYTE, (15, 35), (0, 90), 61.02, 1),
    "aniongap baseexcess": Analyte(valence=1),
    "calcium ca": Analyte(_MILLIMOLAR, (7, 12), (3, 30), 40.078, 2),
    "ionizedcalcium calciumionized freecalcium ica": Analyte(molar_mass=40.078, valence=2),
    "magnesium mg": Analyte(_MILLIMOLAR, (1.5, 3), (0.1, 35), 24.305, 2),
    "phosphate phosphorus phos": Analyte(_MILLIMOLAR, (2.3, 7), (0.1, 40), 30.974),
    "cholesterol chol": Analyte(_MILLIMOLAR, (100, 300), (15, 2500), 386.65),
    "hdl ldl hdlcholesterol ldlcholesterol cholesterolhdl cholesterolldl": Analyte(
        molar_mass=386.65
    ),
    "triglycerides triglyceride tg": Analyte(_MILLIMOLAR, (60, 400), (8, 30000), 885.7),
    "uricacid urate": Analyte(_MICROMOLAR, (3, 10), (0, 60), 168.11),
    "iron": Analyte(molar_mass=55.845),
    "ammonia": Analyte(molar_mass=17.031),
    "ethanol": Analyte(molar_mass=46.07),
    "cortisol": Analyte(molar_mass=362.46),
    "thyroxine t4 freet4 ft4": Analyte(molar_mass=776.87),
    "wbc whitecells leukocytes leucocytes": Analyte(_COUNT, (3, 30), (0, 1000)),
    "platelets platelet plt plaquettes": Analyte(_COUNT, (50, 500), (0, 6000)),
    "troponin troponine trop troponini troponint tni tnt ctni ctnt crp creactiveprotein bnp "
    "ntprobnp probnp ddimer ferritin procalcitonin alt ast ggt alp ldh ck cpk creatinekinase "
    "lipase amylase myoglobin hcg psa afp cea tsh il6": UNBOUNDED,
}
_BY_NAME = {name: analyte for names, analyte in _ANALYTES.items() for name in names.split()}
_QUALIFIERS = re.compile(
    r"serum|plasma|blood|whole|venous|arterial|capillary|body|core|oral|total|fasting|random|poc"
    r"|level|value|result|count|lab|hs|high|sensitivity|mass|moles|volume|in|or|at|of|by|on"
    r"|first|last|min|max|mean|peak|initial|baseline|adm|admit|admission|triage|discharge|patient"
)
_OTHER_SPECIMENS = re.compile(r"urine|urinary|csf|fluid|pleural|ascites|direct|indirect")


@lru_cache(maxsize=65_536)
def find_analyte(name: str) -> Analyte:
    """Return the reference data for the test or variable `name`, such as "Creatinine (serum)"."""
    words = [word for word in _split_words(name) if not _QUALIFIERS.fullmatch(word)]
    core = [word for word in words if not _OTHER_SPECIMENS.fullmatch(word)]
    for length in range(len(core), 0, -1):
        analyte = _BY_NAME.get("".join(core[:length]))
        if analyte and all(map(is_known_unit, core[length:])):
            is_blood = len(core) == len(words)
            return analyte if is_blood else analyte._replace(typical=None, possible=None)
    return Analyte()


def find_synonym(name: str, known_names: Iterable[str]) -> str | None:
    """Return the only one of `known_names` that is the analyte `name`: "Hemoglobin" for "Hgb"."""
    analyte = find_analyte(name)
    if analyte.typical is None:  # such an entry can stand for several tests
        return None
    synonyms = [known_name for known_name in known_names if find_analyte(known_name) == analyte]
    is_unique = len(synonyms) == 1 and find_unit_in_name(synonyms[0]) == find_unit_in_name(name)
    return synonyms[0] if is_unique else None


def find_unit_in_name(name: str) -> str | None:
    """Return the unit that ends `name`, as in "weight_kg" and "Creatinine (mg/dL)", or None."""
    words = _split_words(name)[1:]
    endings = ("/".join(words[-length:]) for length in (2, 1) if len(words) >= length)
    return next(
        (unit for unit in endings if is_known_unit(unit) and unit not in ("min", "1")), None
    )


def _split_words(name: str) -> list[str]:
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name))
    return re.findall(r"[^\W_]+", text.casefold())
