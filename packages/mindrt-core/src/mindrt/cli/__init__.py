"""The `mindrt` command. Each subcommand has a module of its own."""

import click

import mindrt
from mindrt.cli.bench import bench
from mindrt.cli.check_backend import check_backend
from mindrt.cli.compile import compile_command
from mindrt.cli.devices import devices
from mindrt.cli.exec import exec_command
from mindrt.cli.inspect import inspect
from mindrt.cli.new_backend import new_backend
from mindrt.cli.profile import profile
from mindrt.cli.run import run
from mindrt.cli.terminal import Examples, safe
from mindrt.cli.verify import verify

__all__ = ["main"]


class _Commands(click.Group, Examples):
    """Turns a user's mistake into one message and the exit status 1."""

    def invoke(self, context: click.Context) -> object:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise  # click ends quietly when the reader of a pipe has gone
        except (mindrt.MindrtError, OSError, MemoryError) as error:
            raise click.ClickException(safe(str(error) or type(error).__name__)) from error


@click.group(
    "mindrt",
    cls=_Commands,
    commands=[run, compile_command, inspect, bench, profile, verify, exec_command, devices, new_backend, check_backend],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""
    mindrt inspect hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    mindrt bench model.onnx --dim batch=1,8
    """,
)
@click.version_option(mindrt.__version__)
def main() -> None:
    """Run, inspect, time and check ONNX and PyTorch models."""
