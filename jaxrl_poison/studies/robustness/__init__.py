"""Evaluation of one trained agent under an ensemble of test-time observation attacks."""

from jaxrl_poison.studies.robustness.config import Config
from jaxrl_poison.studies.robustness.ensemble import run
from jaxrl_poison.studies.robustness.html_report import report
from jaxrl_poison.studies.robustness.plots import figures
from jaxrl_poison.studies.robustness.summary import summarise
from jaxrl_poison.studies.robustness.text import describe

__all__ = ["ARTIFACT_NAMES", "Config", "describe", "figures", "report", "run", "summarise"]

ARTIFACT_NAMES = ("report.html", "budget.png", "observation.png")
