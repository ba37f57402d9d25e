"""SIGTERM unwinds the stack, then ends the process."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from jaxrl_poison._runtime.signals import stop_on_sigterm

SCRIPT = """
import signal
from jaxrl_poison._runtime.signals import stop_on_sigterm

with stop_on_sigterm():
    try:
        with stop_on_sigterm():
            signal.raise_signal(signal.SIGTERM)
            print("continued")
    except (Exception, KeyboardInterrupt):
        print("caught")
    finally:
        signal.raise_signal(signal.SIGTERM)
        print("saved")
print("survived")
"""

COMMAND_SCRIPT = """
import signal, sys
from jaxrl_poison import cli

cli.COMMANDS["solve"].run = lambda command: signal.raise_signal(signal.SIGTERM)
sys.exit(cli.main(["solve", "reservoir"]))
"""


def get_handler_in_scope():
    with stop_on_sigterm():
        return signal.getsignal(signal.SIGTERM)


def test_repeated_sigterm_completes_cleanup_and_ends_the_process():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (-signal.SIGTERM, "saved\n", "")


def test_command_reports_sigterm_and_ends_by_it():
    result = subprocess.run([sys.executable, "-c", COMMAND_SCRIPT], capture_output=True, text=True)
    assert result.returncode == -signal.SIGTERM
    assert result.stderr == "jaxrl-poison: terminated; run the same command to resume\n"


def test_default_handler_is_restored():
    assert callable(get_handler_in_scope())
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_application_handler_is_not_replaced():
    previous = signal.signal(signal.SIGTERM, print)
    try:
        assert get_handler_in_scope() is print and signal.getsignal(signal.SIGTERM) is print
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_other_threads_install_no_handler():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_handler_in_scope).result() is signal.SIG_DFL
