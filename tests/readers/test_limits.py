"""Input over a size limit is rejected, in a process with limited memory and CPU time."""

import gzip
import json
import struct
import subprocess
import sys
import zipfile
import zlib

import polars as pl
import pytest
import xlsxwriter

from tests.readers.test_images import write_dicom

READ_ALL = """
import json, resource, sys
import chartfuse.readers.images.dicom, chartfuse.readers.standards.fhir, fastexcel
from chartfuse import Cohort, InputError
from chartfuse.readers.images import load_image
from pathlib import Path

used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
messages = {}
for path in Path(sys.argv[1]).iterdir():
    try:
        if path.suffix in (".png", ".dcm"):
            load_image(path)
        else:
            Cohort(format="fhir", path=path) if "fhir" in path.name else Cohort(path)
    except InputError as error:
        messages[path.name] = str(error)
print(json.dumps(messages))
"""
CAUSES = {
    "cell.csv": "cell of over 30 MB",
    "unclosed.csv": "cell of over 30 MB",
    "line.csv.gz": "line of over",
    "rows.csv.gz": "unpacks to over 300 times",
    "rows.zip": "unpacks to over 300 times",
    "packed.xlsx": "unpacks to over 300 times",
    "rows.parquet": "unpacks to over 300 times",
    "sparse.xlsx": "spans over",
    "wide.csv": "columns",
    "deep.jsonl": "levels deep",
    "deep-fhir.json": "levels deep",
    "huge.png": "million pixels",
    "huge.dcm": "million pixels",
}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")


def write_oversized(directory):
    (directory / "cell.csv").write_text("a,b\n1," + "x" * 31_000_000)
    (directory / "unclosed.csv").write_text('a,b\n1,"' + ("x" * 99 + "\n") * 320_000)
    # Members of a gzip file may follow one another: these unpack to 4 GB.
    (directory / "line.csv.gz").write_bytes(gzip.compress(b"x" * 10**7) * 400)
    rows = (b"1," + b"x" * 997 + b"\n") * 10_000
    (directory / "rows.csv.gz").write_bytes(gzip.compress(rows) * 400)
    for name, member in (("rows.zip", "a.csv"), ("packed.xlsx", "xl/sharedStrings.xml")):
        with zipfile.ZipFile(directory / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(member, rows * 11)
    with xlsxwriter.Workbook(directory / "sparse.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "a")
        sheet.write("XFD1048576", 1)
    constant_frame = pl.DataFrame(
        {str(n): pl.repeat(True, 3_000_000, eager=True) for n in range(40)}
    )
    constant_frame.write_parquet(directory / "rows.parquet", row_group_size=len(constant_frame))
    (directory / "wide.csv").write_text(",".join(map(str, range(30_000))))
    for name in ("deep.jsonl", "deep-fhir.json"):
        (directory / name).write_text('{"a":' * 100_000 + "1" + "}" * 100_000)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 11_000, 11_000, 16, 6, 0, 0, 0), b"IDAT"]
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
    (directory / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    write_dicom(directory / "huge.dcm", Rows=60_000, Columns=60_000)


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    write_oversized(directory := tmp_path_factory.mktemp("oversized"))
    process = subprocess.run(
        [sys.executable, "-c", READ_ALL, directory], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize(("name", "cause"), CAUSES.items())
def test_the_error_names_the_file_and_the_limit(messages, name, cause):
    assert name in messages[name] and cause in messages[name]
