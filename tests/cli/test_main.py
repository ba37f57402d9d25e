"""Tests of the entry point and the help text."""

import subprocess
import sys

from jaxrl_poison import __version__

HELP_SCRIPT = """
import contextlib, sys
from jaxrl_poison.cli import COMMANDS, main

for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert not {"jax", "numpy"} & sys.modules.keys()
"""


def test_help_imports_neither_jax_nor_numpy():
    result = subprocess.run([sys.executable, "-c", HELP_SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Discount factor" in result.stdout
    # Where None selects a default, the help text must state that default.
    assert "None)" not in result.stdout


def test_version(command):
    assert command("--version") == f"jaxrl-poison {__version__}\n"
