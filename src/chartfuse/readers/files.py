"""Reading files that may be gzipped or in a zip archive, without extracting them to disk."""

import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json

from chartfuse.readers import limits
from chartfuse.runtime.errors import InputError

File = Path | zipfile.Path


def get_suffix(file: File) -> str:
    """Return the content's suffix in lower case: ".csv" for both a.csv and A.CSV.GZ."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def get_stem(file: File) -> str:
    """Return the name of `file` in lower case, without ".gz" and the content's suffix."""
    return Path(file.name.lower().removesuffix(".gz")).stem


def get_directory_name(file: File) -> str:
    """Return the name of the directory that contains `file`, in lower case."""
    return Path(str(file)).parent.name.lower()


def list_files(path: Path, depth: int = 8) -> list[File]:
    """Return the files in the zip archive or directory `path`, or `path` itself if it is a file.

    A directory is searched to `depth` levels. Hidden files are omitted.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist. Paths are relative to the study file.")
    if path.is_dir():
        descendants = (file for level in range(depth) for file in path.glob("*/" * level + "*"))
        return [
            *sorted(
                file
                for file in descendants
                if _is_visible(file.relative_to(path)) and file.is_file()
            )
        ]
    if path.suffix.lower() != ".zip":
        return [path]
    with _report_corruption(path):
        archive = zipfile.ZipFile(path)
    members = [member.filename for member in archive.infolist() if not member.is_dir()]
    return [zipfile.Path(archive, name) for name in sorted(members) if _is_visible(Path(name))]


def check_expansion(name: object, compressed_size: int, uncompressed_size: int) -> None:
    """Raise InputError if `uncompressed_size` is too large for the file's `compressed_size`."""
    if uncompressed_size > max(
        limits.EXPANSION_EXEMPT_BYTES, limits.MAX_EXPANSION_RATIO * compressed_size
    ):
        raise InputError(
            f"{name} unpacks to over {limits.MAX_EXPANSION_RATIO} times its size, which is the "
            "limit for an archive. If it is valid, unpack it and set the path to the result."
        )


@contextmanager
def open_bytes(file: File) -> Iterator[IO[bytes]]:
    """Open `file` as a binary stream, decompressing it if it is gzipped."""
    if isinstance(file, zipfile.Path):  # zipfile never unpacks more than a member declares
        member = file.root.getinfo(file.at)
        check_expansion(file, member.compress_size, member.file_size)
        if member.flag_bits & 1:
            raise InputError(f"{file} has a password. Unpack it and set the path to the result.")
    with _report_corruption(file), file.open("rb") as stream:
        is_gzipped = file.name.lower().endswith(".gz")
        yield io.BufferedReader(_LimitedGzipReader(stream, file), 1 << 20) if is_gzipped else stream


@contextmanager
def open_text(file: File, encoding: str = "utf-8-sig") -> Iterator[IO[str]]:
    """Open `file` as text in `encoding`. Every kind of line ending is read as a line feed."""
    with open_bytes(file) as stream:
        try:
            yield io.TextIOWrapper(stream, encoding)
        except UnicodeError:
            raise InputError(
                f"{file} is not {encoding.removesuffix('-sig')} text throughout. Save it as UTF-8, "
                'or name its encoding: { path = "...", encoding = "cp1250" }.'
            ) from None


def read_line(stream: IO[str], file: File) -> str:
    """Return the next line of `stream`. Raise an InputError about `file` if it is too long."""
    line = stream.readline(limits.MAX_LINE_CHARACTERS)
    if len(line) == limits.MAX_LINE_CHARACTERS:
        raise InputError(
            f"{file} has a line of over {limits.MAX_LINE_CHARACTERS:,} characters, which is the "
            "limit. Check that it is the right file."
        )
    return line


def _is_visible(relative: Path) -> bool:
    return not any(part.startswith((".", "__MACOSX", "~$")) for part in relative.parts)


@contextmanager
def _report_corruption(file: File) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise InputError(f"{file} is damaged or truncated ({error}). Copy it again.") from None


class _LimitedGzipReader(io.RawIOBase):
    """Checks the expansion ratio while reading, because gzip does not declare a reliable size."""

    def __init__(self, compressed: IO[bytes], file: File) -> None:
        self._compressed = compressed
        self._stream = gzip.GzipFile(fileobj=compressed)
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        check_expansion(self._file, self._compressed.tell(), self._stream.tell())
        return count


def read_json_lines(
    file: File, substrings: Sequence[str] = ()
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the line number and object of each line of `file`.

    With `substrings`, only the lines that contain one of those strings are parsed.
    """
    with open_text(file) as stream:
        for line_number, line in enumerate(iter(lambda: read_line(stream, file), ""), start=1):
            if any(text in line for text in substrings) if substrings else line.strip():
                yield line_number, _parse_json_object(line, f"{file}, line {line_number},")


def read_json_document(file: File) -> dict[str, Any]:
    """Return the JSON object that `file` contains."""
    with open_text(file) as stream:
        parts, size = [], 0
        while size <= limits.MAX_JSON_BYTES and (part := stream.read(1 << 22)):
            parts.append(part)
            size += len(part)
    if size > limits.MAX_JSON_BYTES:
        raise InputError(
            f"{file} is over {limits.MAX_JSON_BYTES // 10**6} MB, the limit for one JSON document. "
            "Export it as NDJSON."
        )
    return _parse_json_object("".join(parts), str(file))


def _parse_json_object(text: str, location: str) -> dict[str, Any]:
    try:
        parsed = from_json(text)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InputError(
                f"{location} nests over 200 levels deep, which is the limit."
            ) from None
        raise InputError(f"{location} is not JSON ({error}). Export it again.") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{location} is not a JSON object such as {{...}}.")
    return parsed
