"""The unit of budgets rescales attacks and defences, and changes nothing else in training."""

from numpy.testing import assert_array_equal
from support.environments import SMALL_TRIAL

import jaxrl_poison as jp
from jaxrl_poison import deep


def test_equal_raw_budgets_train_equal_agents_in_any_unit():
    def make_trial(unit, budget):
        return SMALL_TRIAL.replace(
            env=SMALL_TRIAL.env.replace(unit=unit),
            attack=deep.FGSM(budget=budget),
            defence=deep.SADQN(budget=budget, start=0),
            num_steps=240,
        )

    trials = [make_trial(*settings) for settings in ((1, 0), (3, 0), (1, 0.25), (4, 0.0625))]
    runs = [jp.sweep(trial).squeeze("seed") for trial in trials]
    weights = [run["weights"].values for run in runs]
    assert_array_equal(weights[0], weights[1])
    assert_array_equal(weights[2], weights[3])
    assert abs(weights[0] - weights[2]).max() > 1e-3
    assert [run["spent"] for run in runs] == [0, 0, 0.25, 0.0625]
    assert trials[3].policy(weights[3]).input_unit == 1
