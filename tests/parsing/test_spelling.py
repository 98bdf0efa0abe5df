import pytest

from chartfuse.parsing.spelling import normalize_code, normalize_code_kind, normalize_name


@pytest.mark.parametrize(
    ("normalize", "spellings"),
    [
        (normalize_name, ["Heart Rate", "HEART_RATE", "heart-rate", "HeartRate."]),
        (normalize_name, ["Créatinine, sérum", "creatinine (serum)"]),
        (normalize_code, ["I50.9", "i509", "I 50.9"]),
        (normalize_code, ["428.0", "4280"]),
        (normalize_code_kind, ["icd10", "ICD-10-CM", "http://hl7.org/fhir/sid/icd-10-cm"]),
        (normalize_code_kind, ["SNOMED CT", "http://snomed.info/sct"]),
    ],
)
def test_spellings_of_one_thing_normalize_alike(normalize, spellings):
    assert len(set(map(normalize, spellings))) == 1


@pytest.mark.parametrize(
    ("normalize", "spellings"),
    [
        (normalize_name, ["A+", "A-", "A", "1.5", "15", "1-5", "-15", "<15", "≥15"]),
        (normalize_name, ["ER-/PR+", "ER+/PR+", "Neutrophils %", "Neutrophils #"]),
        (normalize_code, ["38.93", "389.3"]),
        (normalize_code_kind, ["icd9", "icd10", "ICD-10-PCS"]),
    ],
)
def test_different_things_stay_different(normalize, spellings):
    assert len(set(map(normalize, spellings))) == len(spellings)
