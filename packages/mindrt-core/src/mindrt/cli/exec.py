"""`mindrt exec`."""

import os
import subprocess
import sys
from typing import cast

import click
from click.core import ParameterSource

from mindrt.cli.job import takes_options
from mindrt.cli.terminal import Examples, safe
from mindrt.options import OptionKeywords


@click.command(
    "exec",
    cls=Examples,
    context_settings={"allow_interspersed_args": False},
    epilog="""
    mindrt exec -- python app.py
    mindrt exec --precision int8 --cache build/mindrt -- uvicorn app:server --workers 4
    """,
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@takes_options
def exec_command(command: tuple[str, ...], options: OptionKeywords) -> None:
    """Run a program that was written for onnxruntime on mindrt, without editing it.

    Every InferenceSession takes the options that are given here, in each Python process that the command starts.
    """
    from mindrt.compat.onnxruntime.installing import inherited_variables

    source_of = click.get_current_context().get_parameter_source
    given = {name: setting for name, setting in options.items() if source_of(name) is not ParameterSource.DEFAULT}
    environment = os.environ | inherited_variables(cast("OptionKeywords", given))
    try:
        if sys.platform == "win32":  # its `exec` returns to the shell before the program has ended
            raise click.exceptions.Exit(subprocess.call(command, env=environment))
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise click.ClickException(safe(f"cannot run {command[0]!r}: {reason}.")) from error
