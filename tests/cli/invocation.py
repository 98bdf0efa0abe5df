import pytest

from chartfuse.cli import main


def run_command(capsys, *arguments):
    """Run `chartfuse` with `arguments`, and return its exit status, stdout and stderr."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return exit_info.value.code, *capsys.readouterr()
