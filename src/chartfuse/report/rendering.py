"""Rendering of Jinja templates, with all values escaped."""

import base64
import functools
import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

# XML forbids these, and one in a label would make an exported figure unreadable.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def render_template(template: str, **values: Any) -> Markup:
    """Return the file `template` of the templates directory, rendered with `values`."""
    text = _get_environment().get_template(template).render(values)
    return Markup(_CONTROL_CHARACTERS.sub(" ", text))


def embed_in_iframe(page: str) -> str:
    """Return `page` in a sandboxed iframe, so that a notebook gets neither styles nor scripts."""
    iframe = '<iframe sandbox="allow-downloads" srcdoc="{}" width="100%" height="720"></iframe>'
    return str(Markup(iframe).format(str(page)))


def encode_data_uri(content: str | bytes, media_type: str) -> str:
    """Return `content` as a base64 `data:` URI of `media_type`."""
    # The byte order mark tells Excel that a CSV file is UTF-8.
    encoding = "utf-8-sig" if media_type == "text/csv" else "utf-8"
    data = content.encode(encoding) if isinstance(content, str) else content
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


@functools.cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("chartfuse.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_uri"] = encode_data_uri
    return environment
