"""SA-PPO: a penalty on the change of a policy within the budget."""

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_poison.deep.agents.base import PolicyFn
from jaxrl_poison.deep.attacks.ascent import maximise_loss
from jaxrl_poison.deep.attacks.victim import compute_linf_bounds
from jaxrl_poison.deep.defences.base import PolicyBatch, RampedDefence
from jaxrl_poison.deep.networks.distributions import Categorical, Gaussian
from jaxrl_poison.spec import field
from jaxrl_poison.validation import COUNT, NON_NEGATIVE

type _Observation = Float[Array, " *shape"]


class SAPPO(RampedDefence):
    """State-adversarial PPO (Zhang et al. 2020): a penalty on the worst-case KL divergence.

    PGD finds the worst perturbation, so the penalty is a lower bound and certifies nothing.

    Attributes:
        weight: Coefficient of the penalty, the paper's kappa.
        steps: Number of PGD steps, from a random start.
    """

    weight: float = field(default=0.1, dtype=float, within=NON_NEGATIVE)
    steps: int = field(default=3, static=True, dtype=int, within=COUNT)

    def policy_loss(
        self,
        ppo_loss: Float[Array, " batch"],
        policy: PolicyFn,
        batch: PolicyBatch,
        progress: Float[Array, ""],
    ) -> Float[Array, " batch"]:
        """Adds `weight` times the largest KL(policy(s) || policy(s + perturbation)) found."""
        threat, observations = self.make_threat(progress), batch.observation

        def find_perturbation(
            key: PRNGKeyArray, observation: _Observation, low: _Observation, high: _Observation
        ) -> _Observation:
            clean = policy(observation[None])

            def compute_loss(perturbation: _Observation, _: Array) -> Float[Array, ""]:
                return _compute_divergence(clean, policy((observation + perturbation)[None]))[0]

            bounds = low - observation, high - observation
            return maximise_loss(compute_loss, key, threat, bounds, self.steps)

        keys = jax.random.split(batch.key, len(observations))
        box = compute_linf_bounds(batch.env, observations, threat.budget)
        perturbations = jax.vmap(find_perturbation)(keys, observations, *box)
        perturbed = observations + jax.lax.stop_gradient(perturbations)
        return ppo_loss + self.weight * _compute_divergence(policy(observations), policy(perturbed))


def _compute_divergence(
    clean: Categorical | Gaussian, perturbed: Categorical | Gaussian
) -> Float[Array, " batch"]:
    if isinstance(clean, Gaussian) and isinstance(perturbed, Gaussian):
        # More noise would lower the penalty, without making the mean action any more robust.
        log_std = jax.lax.stop_gradient(clean.log_std)
        clean, perturbed = clean._replace(log_std=log_std), perturbed._replace(log_std=log_std)
    return clean.kl_divergence(perturbed)  # type: ignore[arg-type]  # Both have one family.
