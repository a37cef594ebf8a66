"""The README, the docs and the notebook do what they say."""

import ast
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import bdqn_jax as bdqn
from bdqn_jax.cli import parser
from experiments import cost_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page, language):
    lines = "".join(blocks(page, language)).replace("\\\n", "").splitlines()
    found = (re.search(r"\bbdqn (.*?)['\"]?$", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, bdqn_command, tmp_path, monkeypatch):
    """`sh` and `python` blocks are run. `bash` blocks need hours or hardware, so are parsed."""
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "toml"):
        Path(block.split()[1]).write_text(block)
    for words in commands(page, "sh"):
        status, _, err = bdqn_command(*words)
        assert status == 0, err
    for words in commands(page, "bash"):
        assert parser.parse([re.sub(r"^\$\w+$", "0", word) for word in words])
    exec("\n".join(blocks(page, "python")), {})
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_is_short_uses_public_names_and_shows_its_effect(path):
    """Each ends by asserting its own effect."""
    text = path.read_text()
    assert len(text.splitlines()) < 60 and text.splitlines()[-1].startswith("assert")
    assert set(re.findall(r"\bbdqn\.(\w+)", text)) <= set(bdqn.__all__) and "bdqn_jax." not in text
    runpy.run_path(str(path))


def test_the_settings_page_is_current():
    written = subprocess.check_output([sys.executable, ROOT / "docs/settings_page.py"], text=True)
    assert (ROOT / "docs/settings.md").read_text() == written, "Run make docs."


def test_the_keywords_for_editors_are_current():
    written = subprocess.check_output([sys.executable, ROOT / "docs/keywords_module.py"], text=True)
    stored = (ROOT / "src/bdqn_jax/settings/keywords.py").read_text()
    assert ast.dump(ast.parse(stored)) == ast.dump(ast.parse(written)), "Run make docs."


def test_the_notebook_runs_and_its_agent_opens_the_lock():
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", as_version=4)
    cells = nbclient.NotebookClient(notebook).execute().cells
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    assert any("Mean return by vote: 1.0" in output.get("text", "") for output in outputs)
    assert "image/png" in outputs[-2].data and "prior" in outputs[-1].data["text/markdown"]


def test_the_scaling_page_holds_the_cost_models_tables():
    assert cost_model.tables() in (ROOT / "docs/scaling.md").read_text()
