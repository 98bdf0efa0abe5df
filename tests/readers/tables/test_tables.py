"""Each export of a table gives the same cohort as the clean file, or an error with the cause."""

import csv
import gzip
import io
from datetime import date, datetime

import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from chartfuse import Cohort, InputError, Task
from chartfuse.cohort.schema.input_schema import InputSchema
from chartfuse.outcomes.targets import build_targets
from chartfuse.readers import read_for_scoring
from chartfuse.readers.tables import delimited

HEADER = ["visit", "seen", "weight", "sex", "note", "died"]
ROWS = [
    ["007", date(2024, 1, 31), 1234.5, "Féminin", 'Fièvre; "vive",\ntoux à 39 °C', "yes"],
    ["008", date(2024, 2, 1), 0.25, "Masculin", "RAS", "no"],
    ["010", date(2024, 3, 2), None, "Féminin", None, "no"],
]
KEYS = {"id": "visit", "time": "seen", "features": ["weight", "sex"], "text": ["note"]}
FRAME = pl.DataFrame(ROWS, HEADER, orient="row")


def format_csv(rows=ROWS, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def transform_column(column, transform):
    return [
        [
            transform(cell) if index == column and cell is not None else cell
            for index, cell in enumerate(row)
        ]
        for row in ROWS
    ]


def read_content(source, **keys):
    cohort = Cohort(source, **(KEYS | keys))
    y = build_targets(Task(labels=["died"]), cohort).y.tolist()
    return cohort.encounters.rows(), cohort.variables.rows(), cohort.notes.rows(), y


def write_file(directory, data, name="visits.csv"):
    (directory / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return directory / name


def test_the_clean_table():
    encounters, variables, notes, y = read_content(FRAME)
    assert encounters[0] == ("007", "007", datetime(2024, 1, 31, 23, 59, 59, 999999))
    assert variables == [(1234.5, "féminin"), (0.25, "masculin"), (None, "féminin")]
    assert [note[-1] for note in notes] == [ROWS[0][4], "RAS"] and y == [[1], [0], [0]]


EQUIVALENT_EXPORTS = {
    "plain": format_csv(),
    "tabs": format_csv(delimiter="\t"),
    "pipes": format_csv(delimiter="|"),
    "quoted": format_csv(quoting=csv.QUOTE_ALL),
    "windows": format_csv().replace("\n", "\r\n").encode("cp1252"),
    "old mac": format_csv().replace("\n", "\r"),
    "utf-16": format_csv(delimiter="\t").encode("utf-16"),
    "byte order mark": format_csv(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "decimal comma": format_csv(
        transform_column(2, lambda n: str(n).replace(".", ",")), delimiter=";"
    ),
    "thousands": format_csv(transform_column(2, "{:,}".format)),
    "spaced thousands": format_csv(
        transform_column(2, lambda n: f"{n:,}".replace(",", "\xa0").replace(".", ","))
    ),
    "day first": format_csv(transform_column(1, "{:%d/%m/%Y}".format)),
    "month first": format_csv(transform_column(1, "{:%m/%d/%y}".format)),
    "serial dates": format_csv(transform_column(1, lambda day: (day - date(1899, 12, 30)).days)),
    "month names": format_csv(transform_column(1, "{:%d-%b-%Y}".format)),
    "answers": format_csv([[*r[:5], a] for r, a in zip(ROWS, ["Y", "No", "FALSE"], strict=True)]),
    "title": "sep=,\nWard 4 report,,\nExported:,today\n\n" + format_csv(),
    "group names": "Visit,,Patient,,,\n" + format_csv(),
    "capitals": format_csv(header=[f" {name.upper()} " for name in HEADER]),
    "empty rows": format_csv([ROWS[0], [], ["  "], *ROWS[1:], [""] * 6]) + "\n\n",
    "row count": format_csv() + "\n(3 rows affected)\n",
    "code fence": "```csv\n" + format_csv() + "```\n",
    "joined exports": format_csv(ROWS[:1]) + format_csv(ROWS[1:]),
    "trailing separator": format_csv([[*row, ""] for row in ROWS]),
    "no last line end": format_csv().rstrip(),
    "spaces": format_csv().replace(',"Fi', ', "Fi').replace(",no\n", ", no \n"),
    "accents apart": format_csv().replace("é", "e\u0301").replace("è", "e\u0300"),
    "NUL": format_csv().replace("toux à", "toux\0à"),
    "from R": format_csv([["NA" if cell is None else cell for cell in row] for row in ROWS]),
    "marker": format_csv().replace(",,Féminin", ",[Not Available],Féminin"),
}


@pytest.mark.parametrize("data", EQUIVALENT_EXPORTS.values(), ids=EQUIVALENT_EXPORTS)
def test_equivalent_exports_give_the_same_cohort(tmp_path, data):
    assert read_content(write_file(tmp_path, data)) == read_content(FRAME)


@pytest.mark.parametrize("size", [1, 7, 60])
def test_the_block_size_does_not_change_the_result(tmp_path, monkeypatch, size):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", size)
    assert read_content(write_file(tmp_path, format_csv())) == read_content(FRAME)


def test_other_file_formats_give_the_same_cohort(tmp_path):
    FRAME.write_parquet(tmp_path / "v[1].parquet")
    FRAME.write_ndjson(tmp_path / "v.jsonl")
    with xlsxwriter.Workbook(tmp_path / "v.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        book.add_worksheet("About").write(0, 0, "Nothing here")
        sheet = book.add_worksheet("Data")
        for number, row in enumerate([["Ward 4"], [], HEADER, *ROWS], start=1):
            sheet.write_row(number, 1, row)
    sources = [
        *(tmp_path / "v[1].parquet", tmp_path / "v.jsonl", FRAME.lazy()),
        *(tmp_path / "v.xlsx", {"path": tmp_path / "v.xlsx", "sheet": "Data"}),
        {
            "path": write_file(tmp_path, format_csv().encode("cp850"), "dos.csv"),
            "encoding": "cp850",
        },
        write_file(tmp_path, gzip.compress(format_csv().encode()), "V.CSV.GZ"),
        pd.DataFrame(ROWS, columns=HEADER).astype({"sex": "category"}).set_index("visit"),
    ]
    for source in sources:
        assert read_content(source) == read_content(FRAME)


def test_a_date_among_workbook_times_is_the_end_of_that_day(tmp_path):
    rows = [
        ["visit", "time", "text"],
        [1, datetime(2024, 1, 1, 9), "a"],
        [1, date(2024, 1, 1), "b"],
    ]
    with xlsxwriter.Workbook(tmp_path / "n.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
    visits = pd.DataFrame({"visit": [1], "end": [datetime(2024, 1, 1, 10)]})
    keys = {"id": "visit", "time": "end", "where": "end > '2020-01-01'"}
    assert Cohort(visits, notes=tmp_path / "n.xlsx", **keys).notes["text"].to_list() == ["a"]


def test_a_typed_number_is_never_read_with_a_thousands_separator(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "v.xlsx") as book:
        book.add_worksheet().write_column(0, 0, ["x", 1.234, "<0,5"])
    assert Cohort(tmp_path / "v.xlsx", features="x").variables["x"].to_list() == [1.234, 0.5]
    typed = Cohort(
        pl.DataFrame({"x": [1.234]}), derive={"y": "x"}, features=["x", "y"], decimal=","
    )
    assert typed.variables.row(0) == (1.234, 1.234)


def test_quotes_that_a_database_left_unescaped_stay_in_the_text(tmp_path):
    text = 'visit\tnote\n1\t"dizzy" since Monday\n2\t5\'10" tall\n3\t"a\nb"\n'
    notes = Cohort(write_file(tmp_path, text), text=["note"]).notes["text"]
    assert notes.to_list() == ['"dizzy" since Monday', "5'10\" tall", "a\nb"]


def test_valid_utf_8_is_never_taken_for_a_code_page(tmp_path):
    name = "舶垦眶赫" * 5
    rows = [[str(n), name if n < 3 else "Base Excess (Blood)"] for n in range(40)]
    assert (
        Cohort(write_file(tmp_path, format_csv(rows, ["a", "b"])), text=["b"]).notes["text"][0]
        == name
    )


INVALID_EXPORTS = {
    "day_first = true": format_csv(transform_column(1, lambda day: f"{day.month}/4/2024")),
    "date_origin": format_csv(transform_column(1, lambda day: 23000)),
    "has a time zone": format_csv()
    .replace("01-31", "01-31T10:00Z")
    .replace("02-01", "02-01 10:00"),
    'decimal = ","': format_csv(transform_column(2, lambda n: "1,234")),
    "duplicate id '007' in rows 2 and 3": format_csv().replace("008", "007"),
    "row 3: the identifier is empty": format_csv().replace("008", ""),
    "spreadsheet has rounded": format_csv().replace("008", "1.23457E+15"),
    "no column 'weight'.*Did you mean 'wieght'": format_csv().replace("weight", "wieght"),
    "two columns named 'sex'": format_csv([[*row, "x"] for row in ROWS], [*HEADER, "sex"]),
    "row 3: 7 cell": format_csv().replace("RAS", "a, b"),
    "row 4: 2 cell": format_csv()[:-14],
    "row 2: a quotation mark": format_csv().partition("toux")[0],
    "only one class": format_csv().replace("yes", "no"),
    "is empty": "",
    "no rows": format_csv([]),
    "has no header": format_csv(ROWS[1:], ROWS[0]),
    "without a byte order mark": format_csv([]).encode("utf-16-le"),
}


@pytest.mark.parametrize(("cause", "data"), INVALID_EXPORTS.items(), ids=INVALID_EXPORTS)
def test_an_ambiguous_or_malformed_table_raises_with_its_cause(tmp_path, cause, data):
    with pytest.raises(InputError, match=f"(?s)visits.csv.*{cause}"):
        read_content(write_file(tmp_path, data))


def test_an_impossible_date_invalidates_only_its_chart(tmp_path):
    faults = Cohort(write_file(tmp_path, format_csv().replace("02-01", "02-30")), **KEYS).faults
    assert list(faults) == ["008"] and "row 3: '2024-02-30' is not a date" in faults["008"]


@pytest.mark.parametrize("name", ["v.csv.gz", "v.xlsx", "v.parquet", "v.jsonl", "v.zip", "v.sav"])
def test_a_damaged_file_is_reported(tmp_path, name):
    with pytest.raises(InputError, match=name):
        read_content(write_file(tmp_path, format_csv(), name))


def test_a_missing_file_gets_a_suggestion(tmp_path):
    write_file(tmp_path, format_csv())
    with pytest.raises(InputError, match=r"does not exist.*Did you mean 'visits.csv'"):
        read_content(tmp_path / "visit.csv")


def test_a_table_to_score_needs_only_the_inputs(tmp_path):
    derive = {"heavy": "weight > 100", "gone": "died = 'yes'"}
    trained = Cohort(
        FRAME, **(KEYS | {"features": ["heavy", "sex"]}), derive=derive, where="died != ''"
    )
    FRAME.select("weight", "sex", "note").write_csv(tmp_path / "new.csv")
    new = read_for_scoring(tmp_path / "new.csv", InputSchema.fit(trained))
    assert new.variables.equals(trained.variables)
    assert new.encounters["id"].to_list() == ["1", "2", "3"]


NOTES = [
    ("cp1250", "Ból w klatce piersiowej, duszność wysiłkowa, obrzęki kończyn."),
    ("cp1250", "Bolest na hrudi, dušnost při námaze, otoky končetin."),
    ("cp1250", "Mellkasi fájdalom, időnként szűnő légszomj."),
    ("cp1250", "Durere în piept, tuse şi greaţă uşoară."),
    ("cp1251", "жен муж"),
    ("koi8-r", "сильная боль в груди и кашель"),
    ("cp1253", "Πόνος στο στήθος"),
    ("cp932", "胸の痛みと息切れ"),
    ("cp1252", "10³/µL"),
    ("cp1252", "fièvre"),
    ("cp1252", "Peña Núñez Ibáñez"),
    ("utf-8", "µ"),
    ("utf-16", "Fièvre, боль"),
    ("cp1254", "Göğüs ağrısı ve nefes darlığı şikayeti."),
    ("cp1252", "Fièvre à 39 °C, œdème, 4 000/mm³, reçu hier, très gêné."),
    ("cp1252", "Sjögren’s and Ménière’s; Guillain-Barré; Behçet; Dr Muñoz."),
    ("cp1252", "¿Dolor torácico? Niño con neumonía."),
    ("cp1252", "Não há inchaço; lesões, pressão alta."),
    ("cp1252", "Smerter i højre lår, kvalme og træthed."),
]


@pytest.mark.parametrize(("encoding", "note"), NOTES)
def test_the_code_page_is_detected(tmp_path, encoding, note):
    ascii_rows = [[number, "Chest pain and fever"] for number in range(1, 300)]
    source = write_file(
        tmp_path, format_csv([*ascii_rows, [0, note]], ["n", "note"]).encode(encoding)
    )
    assert Cohort(source, text=["note"]).notes["text"][-1] == note
