"""The time from sampling to result, by a test's description."""

from datetime import timedelta

import pytest

from chartfuse.readers.standards.result_delays import ResultDelays


@pytest.mark.parametrize(
    ("description", "expected_days"),
    [
        ("Bacteria identified in Blood by Culture", 5),
        ("HÉMOCULTURE", 5),
        ("urine_cx", 3),
        ("Vancomycin [Susceptibility] by Minimum inhibitory concentration (MIC)", 3),
        ("STAPH AUREUS COAG +", 3),
        ("ACID FAST CULTURE", 42),
        ("ACID FAST SMEAR", 1),
        ("Fungus identified in Specimen by Culture", 21),
        ("Tissue Pathology biopsy report", 7),
        ("BRCA1 gene mutation analysis", 14),
        ("Vitamin B1 (send-out)", 7),
        ("Staphylococcus aureus DNA by NAA", 1),
        ("Lactate [Moles/volume] in Blood", 0),
        ("Bacteria [#/area] in Urine sediment", 0),
        ("Cultural background", 0),
    ],
)
def test_default_delays(description, expected_days):
    assert ResultDelays({}).get_delay(description) == timedelta(days=expected_days)


def test_the_longest_matching_override_is_used():
    delays = ResultDelays({"culture": "0h", "blood culture": "2d"})
    assert delays.get_delay("Blood  Culture, Routine") == timedelta(days=2)
    assert delays.get_delay("Urine culture") == timedelta()
    assert delays.get_delay("Biopsy") == timedelta(days=7)
