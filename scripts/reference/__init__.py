"""Generates the manual's reference pages from the code."""

from scripts.reference import commands, output_files, python_api, study_keys

_GENERATORS = {
    "study-file.md": study_keys,
    "commands.md": commands,
    "python-api.md": python_api,
    "output-files.md": output_files,
}


def render_pages():
    """Return the text of each reference page by its file name in docs/."""
    return {
        name: "\n\n".join(filter(None, module.render_blocks())) + "\n"
        for name, module in _GENERATORS.items()
    }
