"""The table of recipes names its rows by text, which nothing else checks before a model needs them."""

import subprocess
import sys

from mindrt_cpu.native.recipes import ANCHORS, NARROWED, UNFUSED, recipe_of
from mindrt_cpu.native.site import Recipe


def test_every_row_names_a_recipe():
    keys = [*((operator,) for operator in (*ANCHORS, *UNFUSED)), *NARROWED]
    assert all(isinstance(recipe_of(*key), Recipe) for key in keys)


def test_the_device_imports_no_recipe_by_itself():
    script = "import sys, mindrt_cpu.native.device; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {f"mindrt_cpu.native.{row.partition(':')[0]}" for row in ANCHORS.values()}.intersection(imported)
