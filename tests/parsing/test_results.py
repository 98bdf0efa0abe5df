import polars as pl
import pytest

from chartfuse import Cohort, InputError
from chartfuse.cohort.variables import infer_variable_kind
from chartfuse.parsing.conventions import Conventions, InvalidCellError
from chartfuse.parsing.results import parse_results
from chartfuse.parsing.units import find_conversion, normalize_unit

RESULTS = {
    "7": {"value": 7},
    "5.0 H": {"value": 5, "flag": "H"},
    "5.0(L)": {"value": 5, "flag": "L"},
    "5.0*": {"value": 5, "flag": "*"},
    "3.1 mmol/L": {"value": 3.1, "unit": "mmol/L"},
    "3.1 mmol/L(H)": {"value": 3.1, "unit": "mmol/L", "flag": "H"},
    "5.2 x10^9/L": {"value": 5.2, "unit": "x10^9/L"},
    "85 years old": {"value": 85, "unit": "years old"},
    "$1,200.50": {"value": 1200.5, "unit": "$"},
    "LESS THAN 10": {"value": 10, "bound": "<", "text": "<10"},
    "≥ 60 mL/min": {"value": 60, "bound": ">=", "unit": "mL/min", "text": ">=60"},
    "90+": {"value": 90, "bound": ">=", "text": "90+"},
    "120 / 80 mmHg": {"value": 120, "second": 80, "unit": "mmHg", "text": "120/80"},
    "<1:40": {"value": 1, "second": 40, "bound": "<", "text": "<1:40"},
    "(6.5)": {"value": -6.5},
    "6.5-": {"value": -6.5},
    "5.9 hemolyzed": {"value": 5.9, "comment": "hemolyzed", "text": "5.9 hemolyzed"},
    **{words: {"text": words} for words in ("negative", "2+", "0-2", "2B", "12:30", "1/2/2020")},
    **{marker: {} for marker in (".a", ".Z", "._", ".", "??", "")},
}


def test_each_form_of_result_gives_its_fields():
    parsed = parse_results(pl.Series(list(RESULTS)), Conventions()).rows(named=True)
    filled = [{name: cell for name, cell in row.items() if cell is not None} for row in parsed]
    assert dict(zip(RESULTS, filled, strict=True)) == RESULTS


def test_a_trailing_minus_is_ambiguous_beside_a_trailing_plus():
    with pytest.raises(InvalidCellError, match="negative or flagged as low"):
        parse_results(pl.Series(["3.1-", "4.0", "5.9+"]), Conventions())


def test_three_decimals_are_ambiguous_in_a_file_with_semicolons(tmp_path):
    path = tmp_path / "births.csv"
    path.write_text("id;weight\na;3.250\nb;980\n")
    with pytest.raises(InputError, match='decimal = ","'):
        Cohort(path, features="weight")
    for decimal, expected in ((",", 3250), (".", 3.25)):
        assert Cohort(path, features="weight", decimal=decimal).variables[0, 0] == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["82.5 kg", "70 kg"], "number"),
        (["$82.5", "$9"], "number"),
        (["1.5", ".a", ".b"], "number"),
        ([*map(str, range(20)), *["R", "refused"] * 5], "number"),
        (["1A", "2B", "3C", "4"], "category"),
        (["5 East", "4 West"], "category"),
        (["<65", ">=65"], "category"),
        (["<=20", "20-50", "20-50", ">50"], "category"),
    ],
)
def test_decorated_numbers_are_numbers_and_bands_are_categories(cells, expected):
    assert infer_variable_kind(pl.Series(cells)) == expected


def test_a_column_of_pairs_is_two_variables():
    cohort = Cohort(
        pl.DataFrame({"id": [1, 2, 3], "bp": ["120/80", "95 / 60", None]}), features="bp"
    )
    assert cohort.variables.to_dict(as_series=False) == {
        "bp": [120, 95, None],
        "bp (second number)": [80, 60, None],
    }


@pytest.mark.parametrize(
    "spellings",
    [
        ("µmol/L", "UMOL/l"),
        ("mcg/mL", "ug/ml"),
        ("mm[Hg]", "mm Hg"),
        ("°C", "Cel"),
        ("bpm", "/min"),
    ],
)
def test_a_unit_has_one_spelling(spellings):
    assert len(set(map(normalize_unit, spellings))) == 1


def test_units_convert_by_dimension_molar_mass_and_valence():
    assert find_conversion("K/uL", "10*9/L") == pytest.approx((1, 0))
    assert find_conversion("°C", "[degF]") == pytest.approx((1.8, 32))
    assert find_conversion("mg/dL", "µmol/L", 113.12) == pytest.approx((88.4, 0), abs=0.01)
    assert find_conversion("mEq/L", "mmol/L", valence=2) == pytest.approx((0.5, 0))
    assert find_conversion("mg/dL", "mmol/L") is None
    assert find_conversion("mmol/mol", "%") is None
