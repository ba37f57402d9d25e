"""The interface between a study module and the commands that run it."""

from typing import TYPE_CHECKING, Any, Protocol

import xarray as xr

from jaxrl_poison.spec import Spec

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Summary = dict[str, Any]
"""A JSON object. Its values may also be NumPy values and non-finite floats."""


class Study[ConfigT: Spec](Protocol):
    """A module that runs a complete experiment and reports on it.

    `summarise`, `describe` and `figures` depend only on the dataset that `run` returns, so they
    also work on results that are read from disk.
    """

    @property
    def ARTIFACT_NAMES(self) -> tuple[str, ...]:
        """Names of all files, besides `results.nc`, that a command may write for this study.

        The command checks them for conflicts before it starts the computation.
        """

    def run(self, config: ConfigT, /) -> xr.Dataset:
        """Runs the experiment that `config` specifies and returns its results."""

    def summarise(self, results: xr.Dataset, /) -> Summary:
        """Computes the JSON object that `--json` prints."""

    def describe(self, results: xr.Dataset, /) -> str:
        """Formats the results for a terminal."""

    def figures(self, results: xr.Dataset, /) -> dict[str, Figure]:
        """Plots the results and returns the figures by file stem."""


class ReportStudy(Protocol):
    """A study whose `ARTIFACT_NAMES` include "report.html"."""

    def report(self, results: xr.Dataset, /) -> str:
        """Renders the results as one self-contained HTML page."""


class PresetStudy[ConfigT: Spec](Study[ConfigT], Protocol):
    """A study with preset configurations, which the `study` command runs."""

    def configure(self, quick: bool, seeds: int | None) -> ConfigT:
        """Builds a preset configuration.

        Args:
            quick: Whether to select the reduced preset, which is a smoke test.
            seeds: Number of seeds, or None for the preset's default.

        Returns:
            The argument for `run`.
        """


class DeepPresetStudy[ConfigT: Spec](PresetStudy[ConfigT], Protocol):
    """A study whose presets depend on an environment."""

    def configure(self, quick: bool, seeds: int | None, env: str = ...) -> ConfigT:
        """Builds a preset configuration for the environment with the name `env`."""
