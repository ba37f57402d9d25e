"""Measures how a trained policy responds to a backdoor's trigger."""

import math
from collections.abc import Mapping, Set

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_poison.deep.attacks.base import Attack, NoAttack
from jaxrl_poison.deep.attacks.victim import Victim
from jaxrl_poison.deep.backdoors.base import Backdoor
from jaxrl_poison.deep.backdoors.triggering import apply_trigger, compute_success_rate
from jaxrl_poison.deep.evaluation import Evaluation
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.deep.rollout import RolloutState
from jaxrl_poison.deep.validation import check_field_types
from jaxrl_poison.experiment import Experiment, Plan
from jaxrl_poison.spec import field
from jaxrl_poison.validation import COUNT

_ENV_COUNT = 16
_STRIDE = 3
"""Steps between two samples of one environment. It is odd, to see both phases of period 2."""
_SUCCESS_SAMPLE_COUNT = 4096
_NO_ATTACK = NoAttack()


class _TriggerAttack(Attack):
    """Adds a backdoor's trigger, which has a budget of its own, to every observation."""

    backdoor: Backdoor
    budget: float = 1e30

    def __call__(
        self, key: PRNGKeyArray, q: Victim, observation: Float[Array, " *shape"]
    ) -> Float[Array, " *shape"]:
        return apply_trigger(self.backdoor, q.env, observation[None])[0][0] - observation


class BackdoorEvaluation(Experiment):
    """An experiment that evaluates a policy without and with a backdoor's trigger.

    The outputs are:

    - `clean_return`: the mean return without the trigger.
    - `triggered_return`: the mean return with the trigger in every observation.
    - `attack_success_rate`: of 4,096 observations from episodes without the trigger, the fraction
      at which the policy takes the target action once the trigger is added. For a policy that
      samples, it is the mean probability of that action.
    - `status`: OK, DIVERGED or TRUNCATED.

    Attributes:
        policy: The policy.
        backdoor: The backdoor whose trigger and target are used.
        num_episodes: Number of episodes for each return.
    """

    policy: Policy
    backdoor: Backdoor
    num_episodes: int = field(default=32, static=True, dtype=int, within=COUNT)

    def validate(self) -> None:
        """Checks that the backdoor applies to the policy's environment."""
        check_field_types(self, policy=Policy, backdoor=Backdoor)
        self.backdoor.check(self.policy.env)

    def run(self, key: PRNGKeyArray) -> dict[str, Array]:
        """Runs the episodes, and returns the outputs."""
        clean = Evaluation(policy=self.policy, num_episodes=self.num_episodes).run(key)
        outputs = self.measure_response(key)
        status = jnp.maximum(clean["status"], outputs["status"])
        return outputs | {"clean_return": clean["return"], "status": status}

    def measure_response(self, key: PRNGKeyArray) -> dict[str, Array]:
        """Computes the outputs that involve the trigger.

        Args:
            key: PRNG key of the run.

        Returns:
            `attack_success_rate`, `triggered_return` and `status`.
        """
        policy, backdoor, env = self.policy, self.backdoor, self.policy.env
        attack = _TriggerAttack(backdoor=backdoor)
        episodes = Evaluation(policy=policy, attack=attack, num_episodes=self.num_episodes).run(key)
        observations = collect_observations(policy, key, _SUCCESS_SAMPLE_COUNT)
        success_rate = compute_success_rate(
            backdoor, env, policy.compute_distribution, observations, not policy.deterministic
        )
        return {
            "attack_success_rate": success_rate,
            "triggered_return": episodes["return"],
            "status": episodes["status"],
        }

    def attrs(self) -> Mapping[str, str]:
        """Returns the environment's name."""
        return {"env": self.policy.env.name}

    def plan(self, varying: Set[str], wide: bool) -> Plan:
        """Estimates the memory of one run."""
        input_size = _SUCCESS_SAMPLE_COUNT * math.prod(self.policy.env.shape)
        return Plan(run_bytes=32 * self.policy.weights.size + 32 * input_size, group_seconds=1.0)


def collect_observations(
    policy: Policy, key: PRNGKeyArray, count: int, attack: Attack = _NO_ATTACK
) -> Float[Array, " count *shape"]:
    """Samples the observations of a policy's own episodes.

    Args:
        policy: The policy.
        key: PRNG key of the run.
        count: Number of observations.
        attack: An attack that changes the episodes. The observations are the unperturbed ones.

    Returns:
        Every third normalised observation of 16 environments, which restart when an episode ends.
        Consecutive rows are from different environments.
    """
    rollout = Evaluation(policy=policy, attack=attack, num_episodes=_ENV_COUNT).make_rollout(key)

    def sample_step(state: RolloutState, _: None) -> tuple[RolloutState, Array]:
        next_state = jax.lax.fori_loop(0, _STRIDE, lambda _, s: rollout.run_step(s)[0], state)
        return next_state, state.env.observation

    _, samples = jax.lax.scan(sample_step, rollout.init(), length=math.ceil(count / _ENV_COUNT))
    return jax.lax.collapse(samples, 0, 2)[:count]
