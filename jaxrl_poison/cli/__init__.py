"""The `jaxrl-poison` command line.

Each command imports the library inside `run`, so that `--help` loads neither JAX nor NumPy.
"""

import os
import sys
from collections.abc import Callable, Sequence

import tyro

from jaxrl_poison._runtime.signals import Terminated, stop_on_sigterm
from jaxrl_poison._version import __version__
from jaxrl_poison.cli.attack import AttackCommand
from jaxrl_poison.cli.audit import AuditCommand
from jaxrl_poison.cli.command import Command
from jaxrl_poison.cli.evaluate import EvaluateCommand
from jaxrl_poison.cli.runtime import configure_jax
from jaxrl_poison.cli.scan import ScanCommand
from jaxrl_poison.cli.simulate import SimulateCommand
from jaxrl_poison.cli.solve import SolveCommand
from jaxrl_poison.cli.study import StudyCommand
from jaxrl_poison.cli.train import TrainCommand
from jaxrl_poison.errors import HostLostError, InputError
from jaxrl_poison.reporting.text import escape_control_codes

COMMANDS: dict[str, Callable[..., Command]] = {
    "simulate": SimulateCommand,
    "solve": SolveCommand,
    "attack": AttackCommand,
    "audit": AuditCommand,
    "train": TrainCommand,
    "evaluate": EvaluateCommand,
    "scan": ScanCommand,
    "study": StudyCommand,
}


@stop_on_sigterm()
def main(arguments: Sequence[str] | None = None) -> int:
    """Parses the command line and runs the command.

    Args:
        arguments: The arguments after the program name. Defaults to `sys.argv[1:]`.

    Returns:
        The exit code: 0 on success, 1 on an I/O error, 2 on invalid input, 130 after SIGINT and
        143 after SIGTERM. Each error is printed to stderr as one line.

    Raises:
        SystemExit: After `--help`, on a usage error, or if a solver fails.
    """
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments == ["--version"]:
        print(f"jaxrl-poison {__version__}")
        return 0
    command = tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="jaxrl-poison",
        description="Measure the robustness of reinforcement learning to reward poisoning and "
        "adversarial observations.",
        args=arguments or ["--help"],
        config=(tyro.conf.FlagCreatePairsOff,),
    )
    try:
        with configure_jax(command):
            command.run()
    except InputError as error:
        _print_error(command.translate_error(str(error)))
        return 2
    except HostLostError as error:
        _print_error(str(error))
        os._exit(1)  # JAX's shutdown barrier would wait for the lost process.
    except OSError as error:
        _print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return 1
    except KeyboardInterrupt:
        _print_error("interrupted; run the same command to resume")
        return 130
    except Terminated:
        _print_error("terminated; run the same command to resume")
        return 143
    return 0


def _print_error(message: str) -> None:
    print(f"jaxrl-poison: {escape_control_codes(message)}", file=sys.stderr)
