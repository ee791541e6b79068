"""`python -m mindrt.cli` is the `mindrt` command."""

from mindrt.cli import main

main(prog_name="mindrt")
