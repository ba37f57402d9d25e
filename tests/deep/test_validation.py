"""Each extension point checks the shapes and the channels of user code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.environments import SMALL_AGENT, SMALL_TRIAL, LinearNetwork, TwoStateEnv

import jaxrl_poison as jp
from jaxrl_poison import deep


class ScalarPerturbation(deep.Attack):
    def __call__(self, key, q, observation):
        return observation.sum()


class VectorReward(deep.Attack):
    def reward_change(self, observation, action):
        return observation


class TruncatingFilter(deep.Defence):
    def filter(self, observation):
        return observation[:1]


class ColumnLoss(deep.Defence):
    def loss(self, td_loss, q, bounds, batch, progress):
        return td_loss[:, None]


class ScalarLoss(deep.Defence):
    def loss(self, td_loss, q, bounds, batch, progress):
        return td_loss.mean()


class UnbatchedNetwork(LinearNetwork):
    def __call__(self, observations):
        return self.layer(observations)[0]


class VectorLeadNetwork(LinearNetwork):
    def bounds(self, low, high):
        return self(low), self(high), self(high)


class VectorRewardEnv(TwoStateEnv):
    def step_env(self, key, state, action, params):
        observation, state, _, *rest = super().step_env(key, state, action, params)
        return observation, state, observation, *rest


class RewardOnly(ScalarPerturbation):
    active_channels = frozenset({"reward"})


class LossOnly(TruncatingFilter):
    active_channels = frozenset({"loss"})


class MisspeltAttack(deep.FGSM):
    active_channels = frozenset({"observations"})


class MisspeltDefence(deep.Round):
    active_channels = frozenset({"filter"})


def trace_training(**changes):
    trial, key = SMALL_TRIAL.replace(**changes), jax.random.key(0)
    jax.eval_shape(lambda: trial.run_steps(key, trial.init_state(key), 0, 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"attack": ScalarPerturbation(budget=1)},
            r"ScalarPerturbation.__call__ returned shape \(\); return shape \(2,\)",
        ),
        ({"attack": VectorReward(budget=1)}, "VectorReward.reward_change returned"),
        ({"attack": deep.FGSM(budget=1, target=jnp.int32)}, "target returned"),
        ({"defence": TruncatingFilter()}, "TruncatingFilter.filter returned"),
        ({"defence": ColumnLoss()}, "ColumnLoss.loss returned"),
        ({"agent": SMALL_AGENT.replace(network=UnbatchedNetwork)}, "UnbatchedNetwork returned"),
        (
            {"agent": deep.DQN(network=VectorLeadNetwork), "defence": deep.SADQN(budget=1)},
            r"VectorLeadNetwork.bounds \(lead\) returned",
        ),
        ({"env": VectorRewardEnv()}, r"VectorRewardEnv.step \(reward\) returned"),
        ({"attack": MisspeltAttack(budget=1)}, "MisspeltAttack.active_channels"),
        ({"defence": MisspeltDefence()}, "MisspeltDefence.active_channels"),
    ],
)
def test_invalid_extension_raises_with_the_name_of_its_hook(changes, message):
    with pytest.raises(jp.InputError, match=message):
        trace_training(**changes)


def test_defence_may_return_one_loss_for_the_batch():
    trace_training(defence=ScalarLoss())


def test_channels_default_to_the_hooks_that_a_subclass_defines():
    assert deep.NoAttack().active_channels == deep.NoDefence().active_channels == set()
    assert deep.Timed(budget=1).active_channels == deep.Round().active_channels == {"observation"}
    assert VectorReward(budget=1).active_channels == {"reward"}
    assert deep.Radial(budget=1).active_channels == {"loss"}


def test_hooks_of_undeclared_channels_are_not_called():
    # Either hook would raise, because its result has the wrong shape.
    trace_training(attack=RewardOnly(budget=1), defence=LossOnly())
    policy = SMALL_TRIAL.replace(defence=LossOnly()).policy(np.zeros(SMALL_TRIAL.network.size))
    assert jax.eval_shape(policy.certified, np.zeros(2), 0.1).shape == ()
