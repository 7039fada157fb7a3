import os
import re
import subprocess
import sys

import pytest

import jaxrl
from docs import make_api
from tests.manual.pages import ROOT, blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_CODE = [page for page in PAGES if any(language in ("python", "sh") for language, _ in blocks(page))]


def follow(page, folder):
    """The pages share their compiled programs."""
    variables = {
        "PYTHONPATH": str(ROOT),
        "JAX_COMPILATION_CACHE_DIR": str(folder.parent / "programs-of-the-manual"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-m", "tests.manual.pages", page]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.heavy
@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_and_the_commands_of_a_page_run_in_an_empty_folder(page, tmp_path):
    done = follow(page, tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "line", ["jaxrl plot --no-such-flag", "python missing.py", 'pip install ".[nothing]"', "make nothing"]
)
def test_a_wrong_command_fails_its_page(line, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```sh\n{line}\n```\n")
    assert follow(page, tmp_path).returncode == 1


def test_the_examples_of_changing_ppo_are_short_stand_alone_and_use_only_public_names():
    public = {name for name, _ in make_api.public(jaxrl)}
    examples = [code for _, code in blocks(ROOT / "docs" / "own-algorithm.md")]
    assert len(examples) == 4
    for code in examples:
        imported = {f"{module}.{name}" for module, name in re.findall(r"from (jaxrl\S*) import (.*)", code)}
        assert imported | set(re.findall(r"\b(jaxrl\.\w+)\(", code)) <= public
        assert len(code.splitlines()) <= 30 and "._" not in code and "import jaxrl\n" in code


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_as_github_shows_the_page(page):
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text("utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_api_reference_is_that_of_the_docstrings():
    assert make_api.PAGE.read_text("utf-8") == make_api.page(), "Run python docs/make_api.py."
