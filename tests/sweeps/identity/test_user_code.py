"""An edit to the package's files is detected whenever it can affect results."""

import importlib.machinery
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.sweeps import run
from jaxrl_poison.sweeps.identity import user_code
from jaxrl_poison.sweeps.storage import metadata


def test_source_digest_follows_edits_to_the_package(tmp_path):
    package = tmp_path / "jaxrl_poison"
    shutil.copytree(Path(jp.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    script = """
from jaxrl_poison._runtime import source_digest
print(source_digest.SOURCE_DIGEST, source_digest.is_source_modified())
with open("jaxrl_poison/tabular/mdp.py", "a") as file:
    file.write("#")
print(source_digest.is_source_modified())
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
        for _ in range(2)
    )
    assert first == [metadata.SOURCE_DIGEST, "False", "True"]
    assert second[0] != first[0]


def edit_source(monkeypatch):
    """Simulates an edit to a source file after a check that found none."""
    assert not user_code.has_user_code(())
    monkeypatch.setattr(user_code, "is_source_modified", lambda: True)


def import_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxrl_poison.new", types.ModuleType("jaxrl_poison.new"))


def reload_module(monkeypatch):
    monkeypatch.setattr(run, "__spec__", importlib.machinery.ModuleSpec(run.__name__, None))


def replace_code_in_place(monkeypatch):
    """Does what IPython's autoreload does."""
    monkeypatch.setattr(jp.Spec.replace, "__code__", jp.Spec.replace.__code__.replace())


@pytest.mark.parametrize("load_code", [import_module, reload_module, replace_code_in_place])
def test_unstored_sweep_reads_the_source_only_after_code_is_loaded(load_code, monkeypatch):
    edit_source(monkeypatch)
    assert not user_code.has_user_code((), is_stored=False)
    load_code(monkeypatch)
    for _ in range(2):
        assert user_code.has_user_code((), is_stored=False)


def test_stored_sweep_always_reads_the_source(tmp_path, monkeypatch):
    trial = tabular.Optimum(mdp=tabular.reservoir())
    jp.sweep(trial, out=tmp_path)
    edit_source(monkeypatch)
    with pytest.raises(jp.InputError, match="different user code"):
        jp.sweep(trial, out=tmp_path)


def test_import_of_an_edited_file_during_a_sweep_prevents_reuse(monkeypatch):
    trial, compile_groups = tabular.Optimum(mdp=tabular.reservoir()), run._compile_groups

    def import_and_compile(*arguments):
        import_module(monkeypatch)
        return compile_groups(*arguments)

    monkeypatch.setattr(run, "_compile_groups", import_and_compile)
    edit_source(monkeypatch)
    assert metadata.get_untraceable(jp.sweep(trial).attrs) == "the package's source"
