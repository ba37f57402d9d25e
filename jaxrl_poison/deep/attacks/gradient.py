"""PGD on other objectives than the victim's own loss: a fixed action, a divergence, or a critic."""

from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Real

from jaxrl_poison.deep.attacks.actuators import GradientActuator
from jaxrl_poison.deep.attacks.ascent import maximise_loss
from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.victim import Victim
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.networks.distributions import Categorical, Distribution, Gaussian
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import field
from jaxrl_poison.validation import COUNT, FINITE

type _Observation = Float[Array, " *shape"]
type _Objective = Callable[[Distribution], Float[Array, ""]]


class TargetedPGD(Attack):
    """PGD towards the same action at every step.

    Attributes:
        target: The index of an action. For continuous actions, a direction `[actions]` along which
            the action is moved as far as possible.
        steps: Number of gradient steps.
    """

    target: float | Real[np.ndarray, " actions"] = field(dtype=float, within=FINITE)
    steps: int = field(default=10, static=True, dtype=int, within=COUNT)

    needs_gradients = True

    def check(self, env: Environment) -> None:
        """Checks that `target` is an action of `env`, or a direction of its continuous actions."""
        if env.is_continuous:
            is_valid = np.shape(self.target) == env.action_shape
            expected = f"a direction of shape {env.action_shape}"
        else:
            is_valid = np.ndim(self.target) == 0 and self.target in range(env.num_actions)
            expected = f"an action from 0 to {env.num_actions - 1}"
        if not is_valid:
            raise InputError(f"target must be {expected} in {env.name}, got {self.target}")

    def __call__(self, key: PRNGKeyArray, q: Victim, observation: _Observation) -> _Observation:
        """Computes the iterate that is closest to the target."""
        command = jnp.asarray(self.target, jnp.float32 if q.env.is_continuous else jnp.int32)
        actuator = GradientActuator(steps=self.steps)
        return actuator.compute_perturbation(q, self.threat, observation, command)


class _ObjectiveAttack(Attack):
    """PGD from a random start on a function of the victim's output.

    Attributes:
        steps: Number of gradient steps.
    """

    steps: int = field(default=10, static=True, dtype=int, within=COUNT)

    needs_gradients = True

    def __call__(self, key: PRNGKeyArray, q: Victim, observation: _Observation) -> _Observation:
        """Computes the iterate with the highest objective."""
        objective = self._make_objective(q, observation)

        def compute_loss(perturbation: _Observation, _: Array) -> Float[Array, ""]:
            return objective(q.distribution(observation + perturbation))

        bounds = q.compute_perturbation_bounds(observation, jnp.inf)
        return maximise_loss(compute_loss, key, self.threat, bounds, self.steps)

    def _make_objective(self, victim: Victim, observation: _Observation) -> _Objective:
        raise NotImplementedError


class MAD(_ObjectiveAttack):
    """Maximal action difference (Zhang et al. 2020): PGD on the divergence from the clean output.

    For discrete actions this is the KL divergence between the softmax of the scores. For continuous
    ones it is the squared change of the mean, in clean standard deviations if the policy has any.
    """

    def _make_objective(self, victim: Victim, observation: _Observation) -> _Objective:
        clean = victim.distribution(observation)
        if not isinstance(clean, Gaussian):
            reference = Categorical(clean.scores)
            return lambda output: reference.kl_divergence(Categorical(output.scores))
        log_std = jnp.where(jnp.isfinite(clean.log_std), clean.log_std, 0)
        weights = jnp.exp(log_std.min() - log_std)
        return lambda output: ((weights * (cast(Gaussian, output).mean - clean.mean)) ** 2).sum()


class CriticAttack(_ObjectiveAttack):
    """The critic attack (Pattanaik et al. 2018): PGD on minus Q(s, policy(x)), with the true s.

    It requires a critic that takes a continuous action. For Q-values, use `PGD(loss="worst")`.
    """

    def _make_objective(self, victim: Victim, observation: _Observation) -> _Objective:
        if (action_value := victim.action_value) is None:
            raise InputError(
                "CriticAttack requires a policy with a critic Q(s, a), such as SAC's or TD3's; "
                "use MAD or PGD"
            )
        return lambda output: -action_value(observation, output.mode())
