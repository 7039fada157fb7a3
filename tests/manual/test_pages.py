import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxrl
from docs import make_api

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


# A page is one script, except that each example of changing PPO stands alone.
EXAMPLES = blocks_of(ROOT / "docs" / "changing-ppo.md")
SCRIPTS = {page.name: "\n".join(blocks_of(page)) for page in PAGES if page.stem != "changing-ppo" and blocks_of(page)}
SCRIPTS |= {f"changing-ppo.md-{number}": code for number, code in enumerate(EXAMPLES, 1)}


@pytest.mark.heavy
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_code_of_a_page_runs_in_an_empty_folder(name, tmp_path):
    (tmp_path / "page.py").write_text(SCRIPTS[name], "utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_examples_of_changing_ppo_are_short_and_use_only_public_names():
    public = {name for name, _ in make_api.public(jaxrl)}
    assert len(EXAMPLES) == 4
    for code in EXAMPLES:
        imported = {f"{module}.{name}" for module, name in re.findall(r"from (jaxrl\S*) import (.*)", code)}
        assert imported | set(re.findall(r"\b(jaxrl\.\w+)\(", code)) <= public
        assert len(code.splitlines()) <= 30 and "._" not in code


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text("utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_api_reference_is_that_of_the_docstrings():
    assert make_api.PAGE.read_text("utf-8") == make_api.page(), "Run python docs/make_api.py."
