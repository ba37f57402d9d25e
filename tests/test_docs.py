"""The manual's examples and the notebooks run as written."""

import re
import shlex
from pathlib import Path

import nbformat
import pytest
import tyro
from nbclient import NotebookClient

from jaxrl_poison import tabular
from jaxrl_poison.cli import COMMANDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON_EXAMPLE = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)
SHELL_EXAMPLE = re.compile(r"^(?:srun )?jaxrl-poison (.*)", re.MULTILINE)
# Examples of the other commands take minutes or need a cluster, so they are only parsed.
EXTRA_ARGUMENTS = {"solve": [], "attack": [], "audit": [], "simulate": ["--runs", "16"]}


def has_examples(page):
    text = page.read_text("utf-8")
    return PYTHON_EXAMPLE.search(text) or SHELL_EXAMPLE.search(text)


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run_and_print_the_documented_output(page, command, capsys):
    text, namespace = page.read_text("utf-8"), {}
    for code, expected_output in PYTHON_EXAMPLE.findall(text):
        exec(code, namespace)
        output = capsys.readouterr().out
        assert not expected_output or output.split() == expected_output.split()
    tabular.write_csv(tabular.reservoir(), "model.csv")
    for line in SHELL_EXAMPLE.findall(text):
        name, *arguments = shlex.split(line, comments=True)
        if name in EXTRA_ARGUMENTS:
            assert command(name, *arguments, *EXTRA_ARGUMENTS[name])
        else:
            assert isinstance(tyro.cli(COMMANDS[name], args=arguments), COMMANDS[name])


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook_runs_outside_the_checkout_and_plots(path, tmp_path, monkeypatch):
    monkeypatch.setenv("QUICK", "1")
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_links_resolve():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in map(str.lower, slugs), (page, path, anchor)
