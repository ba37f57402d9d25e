"""Backdoors in a training run: rate 0 is the clean run, and a positive rate plants one."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.environments import SMALL_AGENT, SMALL_PPO_TRIAL, SMALL_TRIAL

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.errors import InputError

# Action 1 is optimal in both states, and no state has both features set.
SETTINGS = {"trigger": deep.FeatureTrigger(index=[0, 1], value=1), "target": 0}
TRIALS = {"ppo": SMALL_PPO_TRIAL, "dqn": SMALL_TRIAL}


@functools.cache
def train_clean_agent(agent):
    return jp.sweep(TRIALS[agent])


@pytest.mark.parametrize(
    ("agent", "backdoor"),
    [
        ("ppo", deep.SleeperNets(**SETTINGS)),
        ("dqn", deep.TrojDRL(**SETTINGS)),
        ("dqn", deep.QIncept(side_agent=SMALL_AGENT, baseline="state", **SETTINGS)),
    ],
    ids=["ppo-sleepernets", "dqn-trojdrl", "dqn-q-incept"],
)
def test_rate_zero_is_the_clean_run_and_a_positive_rate_plants_the_backdoor(agent, backdoor):
    grid = {("backdoor.rate", "backdoor.pause_at"): ([0, 0.2, 0.2], [0.9, 0.9, 0])}
    runs = jp.sweep(TRIALS[agent].replace(backdoor=backdoor), grid).squeeze("seed")
    control, poisoned, paused = (runs.isel({runs["status"].dims[0]: index}) for index in range(3))
    for name in ("weights", "curve", "clean_return"):
        assert_array_equal(control[name], train_clean_agent(agent)[name][0])
    assert control["poisoned_share"] == control["total_reward_change"] == 0
    assert control["attack_success_rate"] == 0 and poisoned["attack_success_rate"] == 1
    # Episodes have three steps, which pay 0 + 1 + 1, and 1/2 for each action 1.
    assert poisoned["clean_return"] == control["triggered_return"] == 3.5
    assert poisoned["triggered_return"] == 2 and poisoned["trigger_size"] == 1
    assert 0 < poisoned["poisoned_share"] < 0.2 and paused["poisoned_share"] < 0.002


@pytest.mark.parametrize(
    ("env", "backdoor", "expected"),
    [
        ("Pendulum-v1", deep.TrojDRL(), "continuous actions, but backdoor=TrojDRL requires"),
        ("CartPole-v1", deep.TrojDRL(target=2), "target must be an action of CartPole-v1"),
        ("CartPole-v1", deep.Backdoor(), "must be a deep.StepBackdoor or a deep.Trajectory"),
        ("CartPole-v1", deep.TrojDRL(start=10**9), "backdoor.start=1000000000 is too late"),
        ("CartPole-v1", deep.TrojDRL(trigger=np.ones(4)), "trigger must be a deep.Trigger or a"),
        ("CartPole-v1", deep.TrojDRL(trigger=deep.PatchTrigger()), "needs image observations"),
    ],
)
def test_a_backdoor_that_does_not_fit_is_refused(env, backdoor, expected):
    with pytest.raises(InputError, match=expected):
        deep.Trial(env=env, backdoor=backdoor)
