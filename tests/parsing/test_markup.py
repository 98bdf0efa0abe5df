import polars as pl
import pytest

from chartfuse import Cohort
from chartfuse.parsing.text import read_free_text

RTF_HEADER = r"{\rtf1\ansi\ansicpg1252{\fonttbl{\f0 Arial;}}{\colortbl;\red0\green0\blue0;}"
CONVERTED = {
    RTF_HEADER + r"\f0 No chest \b pain\b0 .\par Fi\'e8vre \u8805? 39\par}": (
        "No chest pain.\nFièvre ≥ 39"
    ),
    r"{\rtf1\ansi\ansicpg1251 \'e1\'ee\'eb\'fc}": "боль",
    r"{\rtf1 Fever.}{\rtf1 Addendum.}": "Fever.\nAddendum.",
    "Title: progress\n" + r"{\rtf1 BP <90, <b>low</b>}": "Title: progress\nBP <90, <b>low</b>",
    r"{\rtf1 Truncated \b note": "Truncated note",
    RTF_HEADER + r"\par}": None,
    "<html><head><title>EHR</title><style>p {color: red}</style></head>\n"
    "<body><p>No chest\n <b>pain</b>.</p><p>BP &lt;90&nbsp;mmHg</p><!-- x --></body></html>": (
        "No chest pain.\nBP <90 mmHg"
    ),
    "<P>Seen by <NAME>, <TITLE>. BP <90 and HR >100<o:p></o:p>": (
        "Seen by <NAME>, <TITLE>. BP <90 and HR >100"
    ),
    "<div>a<b and c>d, x<y</div>": "a<b and c>d, x<y",
    "Plan:\nrest<br>fluids": "Plan:\nrest\nfluids",
    "<table><tr><td>WBC</td><td>9 10<sup>3</sup></td></tr><tr><td>K</td><td>4</td></tr></table>": (
        "WBC 9 10^3\nK 4"
    ),
    "<pre>Na 140\nK 4</pre>": "Na 140\nK 4",
    "<p></p>": None,
}


@pytest.mark.parametrize(("note", "expected"), CONVERTED.items())
def test_markup_is_read_as_its_text(note, expected):
    assert read_free_text(pl.Series(["plain text", note])).to_list() == ["plain text", expected]


@pytest.mark.parametrize(
    "note",
    [
        "BP <90 and HR >100",
        "<NAME> of <ADDRESS> seen at <TIME>;  <HR> 80\n\n<B> <I>",
        "Seen by <PHI>Dr X</PHI> in A&E",
        'Typed <img src=x onerror="f()"></svg></pre><script>f()</script>',
        r"C:\rtf\notes {draft}",
    ],
)
def test_plain_text_is_unchanged(note):
    assert read_free_text(pl.Series([note])).to_list() == [note]


def test_text_columns_and_note_tables_lose_their_markup():
    encounters = pl.DataFrame({"id": [1], "complaint": [r"{\rtf1 No \b pain\b0 .}"]})
    notes = pl.DataFrame({"id": [1], "text": ["<p>No <i>pain</i>.</p>"]})
    cohort = Cohort(encounters, id="id", text=["complaint"], notes=notes)
    assert cohort.notes["text"].to_list() == ["No pain."] * 2


@pytest.mark.parametrize("keys", [["note_id", "line"], ["line"], ["note_id"]], ids=" and ".join)
@pytest.mark.parametrize(
    "fragments",
    [
        [r"{\rtf1\an", r"si No chest \b pa", r"in\b0 .\par", r"Fi\'e", "8vre}"],
        ["<p>No chest <", "b>pain</b>.</p><p cla", 'ss="a">Fi&egr', "ave;vre</p>"],
    ],
    ids=["RTF", "HTML"],
)
def test_markup_that_is_split_over_rows_is_joined_first(fragments, keys):
    rows = pl.DataFrame({"id": 1, "note_id": "n", "line": range(len(fragments)), "text": fragments})
    cohort = Cohort(pl.DataFrame({"id": [1]}), id="id", notes=rows.select("id", "text", *keys))
    assert cohort.notes["text"].to_list() == ["No chest pain.\nFièvre"]
