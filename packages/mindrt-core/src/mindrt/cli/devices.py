"""`mindrt devices`."""

from dataclasses import asdict

import click

import mindrt
from mindrt.cli.terminal import Examples, json_option, show_json, show_table, working


@click.command(cls=Examples, epilog="mindrt devices --json")
@json_option
def devices(as_json: bool) -> None:
    """List the installed devices, and why any cannot be used."""
    with working("Opening the devices"):
        found = mindrt.devices()
    if as_json:
        show_json([{**asdict(device), "usable": device.usable} for device in found])
    elif found:
        rows = ((it.name, it.description, "usable" if it.usable else f"unusable: {it.reason}") for it in found)
        show_table(("Device", "Description", "Status"), rows)
    else:
        click.echo("No backend is installed. mindrt-cpu runs anywhere.")
