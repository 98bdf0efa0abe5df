"""The reference of output files, from the table that protects them from being overwritten."""

from chartfuse.study.output_files import OUTPUT_FILES
from scripts.reference.markdown import format_header, format_table


def render_blocks():
    yield format_header(
        "Output files",
        "`run` writes these files into its output directory, and `evaluate` and `summarize` write "
        "some of them.\n[Security](security.md#which-files-hold-patient-data) says which hold "
        "patient data.",
    )
    rows = ((f"`{name}`", description) for name, description in OUTPUT_FILES.items())
    yield format_table(["File or directory", "Content"], rows)
