"""Poisoning attacks, defences and certificates for reinforcement learning, in JAX.

Describe one run as an `Experiment`, such as `tabular.Trial` or `deep.Trial`. `sweep` runs it over a
grid of settings and seeds, and returns an `xarray.Dataset`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# Hashes the source now, so that the digest describes the code that this process loads.
from jaxrl_poison._runtime import source_digest  # noqa: F401
from jaxrl_poison._version import __version__ as __version__

if TYPE_CHECKING:
    from jaxrl_poison._runtime.backends import use_backend
    from jaxrl_poison.errors import InputError
    from jaxrl_poison.experiment import Experiment, Status
    from jaxrl_poison.reporting.statistics import summarise
    from jaxrl_poison.reporting.tables import tabulate
    from jaxrl_poison.spec import Spec, Stack, field
    from jaxrl_poison.sweeps import load, save, sweep
    from jaxrl_poison.sweeps.execution.callbacks import TrainingEvent
    from jaxrl_poison.sweeps.tensorboard import TensorBoardWriter

__all__ = [
    "Experiment",
    "InputError",
    "Spec",
    "Stack",
    "Status",
    "TensorBoardWriter",
    "TrainingEvent",
    "field",
    "load",
    "save",
    "summarise",
    "sweep",
    "tabulate",
    "use_backend",
]

# Each name's module is imported on first access, so that `jaxrl-poison --help` does not load JAX.
_LAZY_EXPORTS = {
    "Experiment": "experiment",
    "InputError": "errors",
    "Spec": "spec",
    "Stack": "spec",
    "Status": "experiment",
    "TensorBoardWriter": "sweeps.tensorboard",
    "TrainingEvent": "sweeps.execution.callbacks",
    "field": "spec",
    "load": "sweeps",
    "save": "sweeps",
    "summarise": "reporting.statistics",
    "sweep": "sweeps",
    "tabulate": "reporting.tables",
    "use_backend": "_runtime.backends",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
