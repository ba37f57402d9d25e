import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.environments import SMALL_AGENT, SMALL_TRIAL, TWO_STATE_ENV, TwoStateEnvParams

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.experiment import Status
from jaxrl_poison.studies import robustness

POLICY = SMALL_TRIAL.policy(np.zeros(SMALL_TRIAL.network.size))


def test_episode_longer_than_max_steps_gives_status_truncated():
    env = TWO_STATE_ENV.replace(params=TwoStateEnvParams(max_steps_in_episode=100_001))
    policy = deep.Policy(env=env, agent=SMALL_AGENT, weights=POLICY.weights)
    evaluation = deep.Evaluation(policy=policy, num_episodes=1)
    with pytest.warns(jp.errors.FailedRunsWarning, match="1 truncated"):
        results = jp.sweep(evaluation, {"max_steps": [evaluation.max_steps, 100_001]})
    assert_array_equal(results["status"][:, 0], [Status.TRUNCATED, Status.OK])
    assert results["return"][1, 0] == 100_000


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (deep.FGSM(budget=1, start=1), "start=1"),
        (deep.RewardPoisoning(budget=1, target=0), "perturbs only rewards"),
    ],
)
def test_training_time_attacks_raise(attack, message):
    with pytest.raises(jp.InputError, match=message):
        deep.Evaluation(policy=POLICY, attack=attack)


def test_robustness_study_rejects_sampled_noise_without_a_noisy_network():
    with pytest.raises(jp.InputError, match="needs a NoisyNet"):
        robustness.Config(policy=POLICY, budget=1, noise="sampled")
