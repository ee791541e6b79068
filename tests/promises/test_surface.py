"""Programs written against an earlier release keep working: the public surface may grow, and never shrinks."""

import pkgutil
from importlib import import_module

import pytest

from mindrt.backend import operators
from tests.promises import surface

LINES = surface.SNAPSHOT.read_text().splitlines()
COMMANDS = [line for line in LINES if line.startswith("$")]
DYNAMO = [line for line in LINES if line.startswith("mindrt.compat.dynamo.")]


def assert_kept(lines):
    broken = [f"{line}: {breach}" for line in lines for breach in surface.breaches(line, LINES)]
    assert not broken, "\n".join(broken)


def test_names_and_parameters():
    assert_kept(sorted({*LINES} - {*COMMANDS, *DYNAMO}))


def test_names_and_parameters_that_need_torch():
    pytest.importorskip("torch")
    assert_kept(DYNAMO)


def test_commands_and_flags():
    assert not {*COMMANDS} - {*surface.command_lines()}


def test_operators_export_what_their_families_define():
    families = [import_module(f"{operators.__name__}.{each.name}") for each in pkgutil.iter_modules(operators.__path__)]
    defined = {name for family in families for name in surface.defined_in(family) if not name.startswith("_")}
    unlisted = (defined & vars(operators).keys()) - {*operators.__all__}
    assert not unlisted, "add these to `__all__` in operators/__init__.py, or start their names with an underscore"


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("a, b=1", "a, b=1, c=2, *, d=3", True),
        ("a, /, *, b", "renamed, b=0", True),
        ("*, a=1", "**options", True),
        ("a, b", "b, a", False),
        ("a, b", "a, *, b", False),
        ("a", "renamed", False),
        ("a", "a, /", False),
        ("a", "a, b", False),
        ("a=1", "a", False),
        ("a=1", "a=2", False),
        ("*, a=1", "", False),
        ("*rest", "", False),
    ],
)
def test_a_changed_signature_is_noticed(old, new, is_kept):
    assert any(surface.changed_calls(surface.parse_parameters(old), surface.parse_parameters(new))) != is_kept


@pytest.mark.parametrize("line", ["mindrt.absent", "mindrt.Model.absent()", "<stats>.absent", "mindrt.Model.trim(a)"])
def test_a_lost_name_is_noticed(line):
    assert any(surface.breaches(line, LINES))
