"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import mindrt
from mindrt import backend
from mindrt.hooks import specifications
from mindrt.options import OptionKeywords

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples_of(page):
    """Blocks marked `python` run, in order. Those marked `py` are fragments."""
    return re.findall(r"^```python\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    source = "\n".join(examples_of(page))
    if "torch" in source:
        pytest.importorskip("torch")
    script = tmp_path / "examples.py"
    script.write_text(source, encoding="utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`.*?`", "", text_of(page), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_index_lists_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"{page.name})" not in text_of("docs/README.md")] == [
        "README.md"
    ]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("docs/api.md", [*mindrt.__all__, *OptionKeywords.__annotations__, *mindrt.observers.__all__]),
        ("docs/python.md", mindrt.ops.__all__),
        ("docs/plugins.md", [*backend.__all__, *(name for name in vars(specifications) if name.startswith("mindrt_"))]),
    ],
)
def test_the_reference_names_all_that_is_public(page, names):
    assert [name for name in names if not re.search(rf"\b{name}\b", text_of(page))] == []
