import polars as pl
import pytest

from chartfuse import Cohort, InputError
from chartfuse.readers.brat import Span, read_brat

TEXT = " Cafe\u0301.\r\nNo left or right rales."


def write_annotations(directory, lines, name="n1"):
    (directory / f"{name}.txt").write_bytes(TEXT.encode())
    (directory / f"{name}.ann").write_text("\n".join(lines))
    return directory


@pytest.mark.parametrize("start", [26, 25], ids=["CRLF as two", "CRLF as one"])
def test_a_span_is_found_however_line_ends_were_counted(tmp_path, start):
    [document] = read_brat(write_annotations(tmp_path, [f"T1\tSign {start} {start + 5}\trales"]))
    assert document.spans == (Span(26, 31, "Sign"),)


def test_fragments_attributes_events_and_codes(tmp_path):
    lines = [
        *("T1\tSign 12 16;26 31\tleft rales", "T2\tSide 20 25\tright", "T3\tSide 0 4\twrong"),
        *("E1\tSign:T1", "A1\tNegated E1", "A2\tPOLARITY T2 MAYBE_NEG"),
        *("N1\tReference T1 UMLS:C0034642\tRales", "#1\tAnnotatorNotes T1\tsure"),
    ]
    [document] = read_brat(write_annotations(tmp_path, lines))
    assert document.spans == (
        Span(12, 31, "Sign", "C0034642", "negated"),
        Span(20, 25, "Side", None, "uncertain"),
    )
    assert document.mismatched == 1


def test_offsets_are_aligned_with_the_normalized_note(tmp_path):
    visits = pl.DataFrame({"id": ["n1", "n2"], "note": [TEXT, "other"]})
    cohort = Cohort(
        visits,
        id="id",
        text=["note"],
        entities=write_annotations(tmp_path, ["T1\tSign 26 31\trales"]),
    )
    [(start, end)] = cohort.entities.select("start", "end").rows()
    assert cohort.notes["text"][0][start:end] == "rales"
    assert cohort.take([1]).entities.is_empty() and cohort.take([1]).annotated
    with pytest.raises(InputError, match="not the text of the note"):
        Cohort(visits.with_columns(note=pl.lit("other")), id="id", text=["note"], entities=tmp_path)


def test_a_malformed_line_is_reported_with_its_number(tmp_path):
    with pytest.raises(InputError, match=r"n1.ann, line 2"):
        read_brat(write_annotations(tmp_path, ["", "T1\tSign five\trales"]))


def read_mentions(directory, note, words, has_source):
    lines = [
        f"T{number}\tSign {note.rindex(word)} {note.rindex(word) + len(word)}\t{word}"
        for number, word in enumerate(words, start=1)
    ]
    (directory / "A.ann").write_text("\n".join(lines))
    if has_source:
        (directory / "A.txt").write_bytes(note.encode())
    visits = pl.DataFrame({"id": ["A"], "note": [note]})
    cohort = Cohort(visits, id="id", text=["note"], entities=directory)
    text = cohort.notes["text"][0]
    return [(start, text[start:end]) for start, end in cohort.entities["start", "end"].rows()]


@pytest.mark.parametrize("has_source", [True, False], ids=["with .txt", "without .txt"])
@pytest.mark.parametrize(
    "note",
    [
        "Admitted.\r\nHas fever.\r\nAlso cough.",
        "\r\n  Admitted.\r\nHas fever.\r\nAlso cough.\r\n",
        " Admitted.\nHas fever.\nAlso cough.",
        "<p>Admitted.</p>\n<p>Has <b>fever</b>.</p><p>Also   cough.</p>",
        r"{\rtf1\ansi Admitted.\par Has \b fever\b0 .\par Also cough.}",
    ],
    ids=["CRLF", "leading CRLF", "leading space", "HTML", "RTF"],
)
def test_offsets_into_the_exported_note_are_remapped(tmp_path, note, has_source):
    mentions = read_mentions(tmp_path, note, ["fever", "cough"], has_source)
    assert mentions == [(14, "fever"), (26, "cough")]
