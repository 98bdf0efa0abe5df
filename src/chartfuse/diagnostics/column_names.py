"""Evidence from a column's name. It supplements the tests on values, which need enough rows."""

import re
import unicodedata

_ID_SUFFIX = r"_?(id|key|barcode|number|num|nbr|nr|no|code|mrn|identifier)"
PATIENT_NAME = (
    rf"(\w+_)?(?<!per_)(patient|subject|person|member|participant)({_ID_SUFFIX})?"
    rf"|(\w+_)?(pat|pt|subj){_ID_SUFFIX}|(unique_?)?pid|usubjid|mrn|ipp"
)
ENCOUNTER_NAME = (
    rf"(\w+_)?(visit|encounter|enc|admission|hadm|stay|case|episode|csn|sejour)({_ID_SUFFIX})?"
    r"|\w+stayid|id"
)
BIRTH_NAME = r"\w*(birth(?!_?w)|naissance|geburt|nacimiento|nascita)\w*|(\w+_)?(dob|yob|born)"

_OUTCOME = re.compile(
    r"death|deceased|mortalit|surviv|follow_?up|readmi|nachbeobacht|seguimiento"
    r"|(^|_)(died|dead|dod|expire[ds]?|alive|vital_?status|outcomes?|last_(contact|seen|known)"
    r"|(days|time|months|years)_?(to|until)|relapse|recurrence|progression|events?|final|drg"
    r"|charges|costs?|os|dss|dfs|dfi|pfs|pfi|rfs|censor\w*|deces|decede|suivi|survie)(_|$)"
)
_END_OF_STAY = re.compile(
    r"(?<!vaginal_)(?<!nipple_)(?<!urethral_)(?<!nasal_)(?<!wound_)discharg|entlass"
    r"|len(gth)?_?(of)?_?stay|stay_?length|(verweil|liege|aufenthalts)dauer|ligduur|degenza"
    r"|(^|_)(disch(?!arg)\w*|dispo|disposition|(\w*(icu|hosp|hospital))?los(_?days)?|last_care\w*"
    r"|sortie|estancia)(_|$)"
)
_DURATION = (
    r"time|days?|nights?|hours?|hrs?|minutes|mins?|weeks?|months?|years?|duration|length"
    r"|jours|duree|temps|tage|dauer|zeit|dias|tiempo|giorni"
)
_STAY = (
    r"hospital(i[sz](ed|ation))?|hosp|inpatient|stay(ed)?|icu|ward|unit|bed|ed|admitted"
    r"|vent(ilat(ed|or|ion))?|hopital|sejour|krankenhaus|internacao"
)
_OBSERVATION = r"fu|fup|follow(ed)?|obs|observ(ed|ation)|study|risk|surv|free|end|exit|stop"
_FILLER = r"(_?(in|on|at|of|the|de|d|en|im|a|total|n|num|number|spent|under)_?|_)*"
_STAY_DURATION, _FOLLOW_UP_DURATION = (
    re.compile(
        rf"(^|_)(({_DURATION}){_FILLER}({period})|({period}){_FILLER}({_DURATION}))(_|$)",
    )
    for period in (_STAY, _OBSERVATION)
)
_BARE_DURATION = re.compile(r"(total_|n_)?(time|days|months|duration|temps|tiempo|zeit)(_\w{1,6})?")
_TIME_UNIT = re.compile(r"d|h|y|m|mo|yrs?|\d|days?|hours|hrs|min|weeks|months|years")
_HISTORY = re.compile(
    r"previous|preceding|history|(^|_)(prior\w*|prev|pre|past|hx|birth|before|family|since|ago"
    r"|last(?!_(contact|follow|fu|care|seen|known))|anterieure?s?|precedente?s?|depuis|seit)(_|$)"
)
_DIAGNOSIS = re.compile(r"(^|(?<!at)(?<!of)_)(diagnos[ie]s|diagnostic|dx)(_|$)")
_IDENTIFIER = re.compile(
    r"(^|_)(id|ids|uuid|mrn|ssn|csn|nhs|ipp|nir|barcode|accession|surname|address|street|zip|zipcode"
    r"|postcode|postal|phone|telephone|e_?mail|dob|birthdate|birthday|prenom)(_|$)"
    r"|^((first|last|given|family|full|patient|middle)_?)?(name|nom)$"
    r"|(date|day)_of_birth|birth_date|(record|account|patient|case|visit|encounter)_(number|no|key)$"
)
_CODED_ATTRIBUTE = re.compile(r"(type|source|class|category|status|race|gender|concept)_id$")


def normalize_name(name: str) -> str:
    """Return `name` in snake_case without accents, also from camelCase."""
    letters = "".join(c for c in unicodedata.normalize("NFD", name) if not unicodedata.combining(c))
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", letters)
    return re.sub(r"[\W_]+", "_", spaced.casefold()).strip("_")


def matches_name(name: str, pattern: str) -> bool:
    """Return whether the normalized `name` matches the whole regular expression `pattern`."""
    return bool(re.fullmatch(pattern, normalize_name(name)))


def is_history_name(name: str) -> bool:
    """Return whether `name` refers to the time before the encounter, as `prior_los` does."""
    return bool(_HISTORY.search(normalize_name(name)))


def is_outcome_name(name: str) -> bool:
    """Return whether `name` refers to an outcome or to the follow-up for one."""
    words = normalize_name(name)
    return bool(
        _OUTCOME.search(words) or _FOLLOW_UP_DURATION.search(words)
    ) and not is_history_name(name)


def is_end_of_stay_name(name: str) -> bool:
    """Return whether `name` refers to something that is known once the stay has ended."""
    words = normalize_name(name)
    return bool(_END_OF_STAY.search(words) or _STAY_DURATION.search(words)) and not is_history_name(
        name
    )


def is_future_name(name: str) -> bool:
    """Return whether `name` refers to something that is unknown when the encounter starts."""
    return is_outcome_name(name) or is_end_of_stay_name(name)


def is_bare_duration_name(name: str) -> bool:
    """Return whether `name` is a duration with no stated subject, such as `time_days`."""
    match = _BARE_DURATION.fullmatch(normalize_name(name))
    return match is not None and (not match[3] or bool(_TIME_UNIT.fullmatch(match[3][1:])))


def is_diagnosis_name(name: str) -> bool:
    """Return whether `name` is this encounter's diagnosis, not an earlier or the admitting one."""
    words = normalize_name(name)
    return bool(_DIAGNOSIS.search(words)) and not is_history_name(name) and "admi" not in words


def is_identifier_name(name: str) -> bool:
    """Return whether `name` identifies a person or a record. `admission_type_id` does not."""
    words = normalize_name(name)
    return bool(_IDENTIFIER.search(words)) and not _CODED_ATTRIBUTE.search(words)
