"""Tests of the translation of library errors into flags."""

import pytest

from jaxrl_poison.cli.attack import AttackCommand
from jaxrl_poison.cli.audit import AuditCommand
from jaxrl_poison.cli.evaluate import EvaluateCommand
from jaxrl_poison.cli.train import TrainCommand

# The model has the name of a flag, and prefixes the loader's errors.
AUDIT = AuditCommand(model="start", budgets=2000, discount=1.0, start="top", drop_unseen=True)
ATTACK = AttackCommand(model="model.csv", target="margin=low", low=5.0, high=1.0, margin=1.0)
TRAIN = TrainCommand(env="CartPole-v1", attack_start=900)
EVALUATE = EvaluateCommand(checkpoint="agent", noise="sampled")


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        (AUDIT, "num_budgets must be small, got 2000", "--budgets must be small, got 2000"),
        (AUDIT, "start: discount must be < 1, got 1.0", "start: --discount must be < 1, got 1.0"),
        (AUDIT, "num_budgets is 2,000", "--budgets is 2,000"),
        (AUDIT, "num_budgets exceeds 20000", "--budgets 2000: --budgets exceeds 20000"),
        (AUDIT, "start: start: unknown state 'top'", "start: --start top: unknown state 'top'"),
        (AUDIT, "nothing is left after drop_unseen=True", "nothing is left after --drop-unseen"),
        (ATTACK, "limits: low=5.0 > high=1.0", "--low 5.0 --high 1.0: --low 5.0 > --high 1.0"),
        (TRAIN, "step 900 is late; lower attack.start", "step 900 is late; lower --attack-start"),
        (TRAIN, "'config.trial.attack.start'", "'config.trial.attack.start' (--attack-start 900)"),
        (EVALUATE, "noise='sampled' (--noise) is invalid", "--noise 'sampled' is invalid"),
    ],
)
def test_parameters_become_flags_with_values(command, message, expected):
    assert command.translate_error(message) == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (AUDIT, "num_protections must be small"),  # --protect has its default.
        (AUDIT, "the discount is too close to 1"),
        (AUDIT, "unknown state 'num_budgets'"),
        (AUDIT, "start states must not be terminal"),
        (AUDIT, "start: row 3: start is 'x'"),  # A column of the file.
        (AUDIT, "discount.csv: no such file"),
        (AUDIT, "runs/num_budgets: no such file"),
        (AUDIT, "start: no such file"),
        (ATTACK, "--target margin=low: unknown state 'margin'"),
        (TRAIN, "env must be a name"),
    ],
)
def test_other_text_is_unchanged(command, message):
    assert command.translate_error(message) == message
