"""The arguments that the commands share: a model, how to compile it, and its inputs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Unpack, get_args

import click

import mindrt
from mindrt.cli.inputs import Inputs, Sizes, named_sizes
from mindrt.cli.terminal import working
from mindrt.options import OptionKeywords, Precision, Strategy

Command = Callable[..., None]


@dataclass(frozen=True)
class Job:
    source: str
    options: OptionKeywords

    def load(self, **changes: Unpack[OptionKeywords]) -> mindrt.Model:
        with working(f"Loading {self.source}"):
            return mindrt.load(self.source, **self.options | changes)


def takes_job(command: Command, *, optional: bool = False) -> Command:
    """Gives a command the parameter `job`. The source of an `optional` one may be empty."""

    @click.argument("source", metavar="[MODEL]" if optional else "MODEL", required=not optional)
    @takes_options
    @functools.wraps(command)
    def with_job(source: str | None, options: OptionKeywords, **values: object) -> None:
        command(job=Job(source or "", options), **values)

    return with_job


def takes_options(command: Command) -> Command:
    """Gives a command the parameter `options`, with those of `load`."""

    @click.option("--device", default="cpu", show_default=True, help="One of those that `mindrt devices` lists.")
    @click.option("--threads", type=click.IntRange(min=1), help="The most threads that a run uses.")
    @click.option("--precision", type=click.Choice(get_args(Precision)), help="Compute float32 products in this.")
    @click.option("--skip-padding", metavar="INPUT", help="Give zeros where this mask is 0, and do not compute them.")
    @click.option("--strategy", type=click.Choice(get_args(Strategy)), default="merged", show_default=True)
    @click.option("--fuse/--no-fuse", default=True, help="Whether to fuse nodes into larger kernels.")
    @click.option("--fallback/--no-fallback", default=True, help="Whether declined nodes may run on the host.")
    @click.option("--trusted", is_flag=True, help="Open model files that can hold pickles, such as .pt2.")
    @click.option(
        "--cache",
        type=click.Path(file_okay=False, readable=False),
        metavar="FOLDER",
        help="Keep the compiled program there, and start from it. It holds machine code, so it must be trusted.",
    )
    @functools.wraps(command)
    def with_options(**values: object) -> None:
        options = {name: values.pop(name) for name in OptionKeywords.__optional_keys__ & values.keys()}
        command(options=options, **values)

    return with_options


def takes_inputs(command: Command) -> Command:
    """Gives a command the parameter `inputs`."""

    @click.option(
        "-i",
        "--input",
        "given",
        multiple=True,
        metavar="[NAME=]FILE",
        help="A .npy, .npz or .json file, or NAME=JSON such as rate=16000. Repeat it for more.",
    )
    @click.option(
        "--dim",
        "dims",
        multiple=True,
        metavar="NAME=SIZE",
        callback=lambda _, __, texts: named_sizes(texts, "batch=8"),
        help="Generate the inputs that are not given, with this size for a named dimension.",
    )
    @click.option(
        "--shape",
        "shapes",
        multiple=True,
        metavar="NAME=SIZES",
        callback=lambda _, __, texts: named_sizes(texts, "image=1,3,224,224"),
        help="Generate them with this whole shape for one input, such as image=1,3,224,224.",
    )
    @click.option("--seed", type=click.IntRange(min=0), help="Generate them from this seed.  [default: 0]")
    @functools.wraps(command)
    def with_inputs(given: tuple[str, ...], dims: Sizes, shapes: Sizes, seed: int | None, **values: object) -> None:
        command(inputs=Inputs(given, dims, shapes, seed), **values)

    return with_inputs
