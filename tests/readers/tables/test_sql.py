"""Against a real PostgreSQL on loopback, which `make test` installs."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from datetime import datetime
from pathlib import Path

import psycopg
import pytest

from chartfuse import Cohort, InputError
from chartfuse.cli import main

PASSWORD = f"p@ss/{secrets.token_hex(8)}"
TABLES = """
CREATE TABLE visits AS SELECT to_char(n, 'FM000') AS visit, n % 2 = 0 AS died, n * 1.5 AS age,
    timestamptz '2024-01-10 12:00+01' AS seen FROM generate_series(1, 40) n;
CREATE TABLE notes AS SELECT visit, seen + shift * interval '1 hour' AS time, '100% sure' AS text
    FROM visits, generate_series(0, 1) shift;
"""


def find_postgres_directory():
    directories = Path("/usr/lib/postgresql").glob("*/bin")
    initdb_path = shutil.which(
        "initdb", path=os.pathsep.join([*map(str, directories), os.environ["PATH"]])
    )
    return (
        Path(initdb_path).parent
        if initdb_path
        else pytest.fail("PostgreSQL is missing: run `make test`.")
    )


@pytest.fixture(scope="module")
def database():
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:

        def run_program(program, *arguments):
            command = [find_postgres_directory() / program, "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(directory, user)
        Path(directory, "password").write_text(PASSWORD)
        run_program(
            "initdb",
            "-U",
            "reader",
            "-A",
            "scram-sha-256",
            "--pwfile=password",
            "--no-sync",
            "-E",
            "UTF8",
            "--no-locale",
        )
        run_program("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k ''")
        try:
            url = f"postgresql://reader@127.0.0.1:{port}/postgres"
            with psycopg.connect(url, password=PASSWORD) as connection:
                connection.execute(TABLES)
            yield url
        finally:
            run_program("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture(autouse=True)
def password(monkeypatch):
    monkeypatch.setenv("CHARTFUSE_SQL_PASSWORD", PASSWORD)


def test_queries_are_read_as_tables_without_later_rows(database):
    cohort = Cohort(
        {"query": "SELECT * FROM visits ORDER BY visit;"},
        notes={"query": "SELECT * FROM notes WHERE text LIKE '%sure'"},
        **{"database": database, "id": "visit", "time": "seen", "features": ["age"]},
    )
    assert cohort.encounters.row(0) == ("001", "001", datetime(2024, 1, 10, 11))
    assert cohort.variables["age"].sum() == 1.5 * 820
    assert cohort.notes["text"].to_list() == ["100% sure"] * 40


def test_the_password_is_in_nothing_that_a_run_writes(database, tmp_path, capfd):
    (tmp_path / "study.toml").write_text(
        f'[data]\ndatabase = "{database}"\nencounters = {{ query = "SELECT * FROM visits" }}\n'
        'features = ["age"]\n[task]\nlabels = ["died"]\n[run]\nmethods = ["structured"]\n'
    )
    with pytest.raises(SystemExit) as exit_info:
        main(["run", str(tmp_path), "--out", str(tmp_path / "out")])
    assert not exit_info.value.code and (tmp_path / "out/report.html").exists()
    output_contents = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert (
        PASSWORD[5:].encode()
        not in b"".join(output_contents) + "".join(capfd.readouterr()).encode()
    )


@pytest.mark.parametrize(
    "query",
    ["DELETE FROM visits RETURNING *", "SELECT 1; DELETE FROM visits", "SELECT * FROM nowhere"],
)
def test_a_query_cannot_write_and_its_failure_is_explained(database, query):
    with pytest.raises(InputError, match=r"query of data\.encounters failed"):
        Cohort({"query": query}, database=database)
    assert len(Cohort({"query": "SELECT * FROM visits"}, database=database)) == 40


def test_a_wrong_or_inline_password_is_rejected_and_redacted(database, monkeypatch):
    monkeypatch.setenv("CHARTFUSE_SQL_PASSWORD", "hunter2")
    for url in (database, database.replace("@", ":hunter2@")):
        with pytest.raises(InputError, match="CHARTFUSE_SQL_PASSWORD") as raised:
            Cohort({"query": "SELECT 1"}, database=url)
        assert "hunter2" not in str(raised.value)
