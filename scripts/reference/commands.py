"""The reference of commands, from the Typer application."""

import inspect

import typer

from chartfuse.cli import build_app
from scripts.reference.markdown import format_header, format_table


def render_blocks():
    yield format_header(
        "Commands",
        "`chartfuse COMMAND --help` prints the same information. "
        "[Running a study](running.md) explains the exit codes.",
    )
    yield from _render_group("chartfuse", typer.main.get_command(build_app()))


def _render_group(prefix, group):
    for name, command in sorted(group.commands.items()):
        if hasattr(command, "commands"):
            yield from _render_group(f"{prefix} {name}", command)
            continue
        yield f"## `{prefix} {name}`"
        yield inspect.cleandoc(command.help)
        if command.params:
            rows = map(_describe_parameter, command.params)
            yield format_table(["Argument or option", "Default", "Meaning"], rows)


def _describe_parameter(parameter):
    usage = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "option":
        flags = ", ".join(parameter.opts)
        usage = flags if parameter.is_flag else f"{flags} {usage}"
    has_default = parameter.default is not None and parameter.default is not False
    default = "required" if parameter.required else f"`{parameter.default}`" * has_default
    return f"`{usage}`", default, parameter.help or ""
