"""The `chartfuse` command, a thin shell on the Python API."""

import os
import signal
import sys
import warnings

import typer

from chartfuse.cli.commands import commands, entity_commands
from chartfuse.runtime.errors import InputError, describe_error

_INTERRUPTED_STATUS = 130


def build_app() -> typer.Typer:
    """Return the Typer application with every command."""
    app = typer.Typer(
        help="Predict clinical outcomes from whole patient charts.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.add_typer(commands)
    app.add_typer(entity_commands, name="entities")

    @app.callback()
    def _parse_global_options(
        version: bool = typer.Option(
            False, "--version", callback=_print_version, is_eager=True, help="Show the version."
        ),
    ) -> None: ...

    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"chartfuse {version('chartfuse')}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    """Run the command with `arguments`, which default to those of the process.

    The exit status is 2 for invalid input, 1 for any other error and 130 after an interrupt.
    """
    from chartfuse.runtime import progress

    if arguments is None:
        # Raise on a scheduler's SIGTERM, so that temporary summaries are deleted.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if not (sys.warnoptions or os.environ.get("CHARTFUSE_DEBUG")):
            # A library's warning is not actionable for the user, and its text can quote a chart.
            warnings.simplefilter("ignore")
    try:
        with progress.display_progress():
            build_app()(arguments, prog_name="chartfuse")
    except (KeyboardInterrupt, SystemExit) as interruption:
        if isinstance(interruption, SystemExit) and interruption.code != _INTERRUPTED_STATUS:
            raise
        typer.echo("Stopped. Rerun with the same output directory or cache to resume.", err=True)
        sys.exit(_INTERRUPTED_STATUS)
    except InputError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        typer.echo(f"Error: {prefix}{error.strerror or error}", err=True)
        sys.exit(2)
    except Exception as error:
        typer.echo(f"Error: {describe_error(error)}", err=True)
        sys.exit(1)
