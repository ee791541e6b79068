"""`mindrt new-backend`."""

import re
from importlib import resources
from pathlib import Path
from string import Template

import click

from mindrt import __version__
from mindrt.cli.terminal import Examples, json_option, show_json
from mindrt.device.context import INTERFACE_VERSION

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "entry_point.py": "src/$module/__init__.py",
    "device.py": "src/$module/device.py",
    "test_kit.py": "tests/test_kit.py",
}
"""Each template, less its suffix, and where it goes."""
_TAKEN = ("core", "cpu", "cuda", "graphkernel", "torch-cpu", "torch-cuda")
"""The names of mindrt's own packages and devices."""


@click.command("new-backend", cls=Examples, epilog="mindrt new-backend mine")
@click.argument("name")
@json_option
def new_backend(name: str, as_json: bool) -> None:
    """Write the package mindrt-NAME: a working backend with a few kernels, to be filled in."""
    if not re.fullmatch(r"(?=.{1,40}$)[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
        rule = "up to 40 lowercase letters, digits and hyphens, such as 'my-chip', and start with a letter"
        raise click.BadParameter(f"it must have {rule}.", param_hint="NAME")
    if name in _TAKEN:
        raise click.BadParameter(f"mindrt itself uses {name!r}. Choose another.", param_hint="NAME")
    folder = Path(f"mindrt-{name}")
    if folder.exists():
        raise click.ClickException(f"{folder} exists already. Remove it, or choose another name.")
    fields = {
        "name": name,
        "module": f"mindrt_{name.replace('-', '_')}",
        "title": name.title().replace("-", ""),
        "version": __version__,
        "interface_version": INTERFACE_VERSION,
    }
    written = []
    for source, target in _FILES.items():
        text = (resources.files("mindrt.cli") / "template" / f"{source}.template").read_text(encoding="utf-8")
        path = folder / Template(target).substitute(fields)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(text).substitute(fields), encoding="utf-8")
        written.append(str(path))
    if as_json:
        show_json({"folder": str(folder), "files": written})
    else:
        click.echo("\n".join(written))
        click.echo(f"\nNext:\n  pip install -e ./{folder}\n  mindrt check-backend {name}")
