"""Error messages for libraries that only an extra, or only some Python versions, install."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from chartfuse.runtime.errors import InputError

_NEWEST_PYTHON = {"openvino_genai": (3, 14), "gdcm": (3, 14), "ray": (3, 14)}
"""The last Python version for which each module has a build, as in pyproject.toml's markers."""


def describe_missing_module(module: str, extra: str | None = None) -> str:
    """Return one line that says how to get `module`, which `extra` installs if it is optional."""
    newest = _NEWEST_PYTHON.get(module)
    if newest and sys.version_info[:2] > newest:
        running, supported = (f"{major}.{minor}" for major, minor in (sys.version_info[:2], newest))
        return (
            f"This needs the package {module}, which has no build for Python {running}. "
            f"Install Chartfuse with Python {supported}."
        )
    target = f"'.[{extra}]'" if extra else "."
    return (
        f"This needs the package {module}. In Chartfuse's source directory, run: "
        f"pip install {target}"
    )


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import in the `with` block to an `InputError` that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(describe_missing_module(str(error.name), extra)) from None
