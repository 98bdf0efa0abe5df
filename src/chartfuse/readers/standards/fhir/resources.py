"""Iterating over the resources of a FHIR export, whatever its files are named."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from chartfuse.readers.files import get_suffix, list_files, read_json_document, read_json_lines
from chartfuse.runtime.errors import InputError

Resource = dict[str, Any]
SUFFIXES = (".ndjson", ".jsonl", ".json")


class ResourceEntry(NamedTuple):
    """A resource, and where it was read."""

    resource: Resource
    location: str
    """The file and line, for error messages."""
    url: str | None = None
    """The `fullUrl` by which its Bundle refers to it."""
    is_bundled: bool = False


class FhirExport:
    """The NDJSON and JSON files at `path`, which is a directory, an archive or a file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files = [file for file in list_files(path) if get_suffix(file) in SUFFIXES]
        if not self._files:
            raise InputError(f"{path} has no FHIR files (.ndjson or .json). Check data.path.")

    def read_resources(self, resource_types: Collection[str]) -> Iterator[ResourceEntry]:
        """Yield the resources of the `resource_types`, including those inside Bundles."""
        for root in self._read_roots(resource_types):
            with report_invalid_resource(root):
                entries = [
                    entry
                    for entry in _flatten_bundles(root)
                    if entry.resource["resourceType"] in resource_types
                ]
            yield from entries

    def _read_roots(self, resource_types: Collection[str]) -> Iterator[ResourceEntry]:
        # Looking for the type's name in a line is many times faster than parsing it.
        substrings = [f'"{resource_type}"' for resource_type in resource_types]
        for file in self._files:
            if get_suffix(file) == ".json":
                yield ResourceEntry(read_json_document(file), str(file))
            else:
                for line_number, resource in read_json_lines(file, substrings):
                    yield ResourceEntry(resource, f"{file}, line {line_number}")


class InMemoryBundle(FhirExport):
    """An export that consists of the parsed `bundle`."""

    def __init__(self, bundle: Resource) -> None:
        self.path, self._bundle = Path("The Bundle"), bundle

    def _read_roots(self, resource_types: Collection[str]) -> Iterator[ResourceEntry]:
        yield ResourceEntry(self._bundle, str(self.path))


@contextmanager
def report_invalid_resource(entry: ResourceEntry) -> Iterator[None]:
    """Convert the error from a malformed resource to an InputError that locates `entry`."""
    try:
        yield
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        resource_type = str(entry.resource.get("resourceType"))[:40]
        raise InputError(
            f"{entry.location}: this {resource_type} is not valid FHIR R4 "
            f"({type(error).__name__}). Check the export with a FHIR validator."
        ) from None


def _flatten_bundles(entry: ResourceEntry) -> Iterator[ResourceEntry]:
    if entry.resource.get("resourceType") == "Bundle":
        for bundle_entry in entry.resource.get("entry", ()):
            child = ResourceEntry(
                bundle_entry.get("resource", {}), entry.location, bundle_entry.get("fullUrl"), True
            )
            yield from _flatten_bundles(child)
    elif "resourceType" in entry.resource:
        yield entry
