"""The built-in attacks on observations."""

from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.attacks.ascent import maximise_loss
from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.objectives import check_target, compute_reversal_loss, resolve_target
from jaxrl_poison.deep.attacks.victim import Victim
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.networks.distributions import Distribution, Gaussian, compute_margin_loss
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import field
from jaxrl_poison.validation import COUNT, PROBABILITY, STEP

_PGD_LOSSES = ("cross_entropy", "margin", "worst")
_MAX_FINITE_BOUND = 1e30
"""gymnax declares an unbounded feature with the largest float32."""

type _Observation = Float[Array, " *shape"]


class RandomSign(Attack):
    """A random perturbation that spends the whole budget: the gradient-free control for `FGSM`."""

    def check(self, env: Environment) -> None:
        """Checks that an L0 attack has bounds to move features to."""
        check_l0_bounds(self, env)

    def __call__(self, key: PRNGKeyArray, q: Victim, observation: _Observation) -> _Observation:
        """Samples a corner of the L-infinity ball, a point of the L2 sphere, or L0 features."""
        bounds = q.compute_perturbation_bounds(observation, jnp.inf)
        return self.threat.sample_boundary(key, observation.shape, *bounds)


class FGSM(Attack):
    """The fast gradient sign method (Goodfellow et al. 2015): one step of steepest ascent.

    Attributes:
        target: The discrete action to promote, or a function from a normalised observation to any
            action. If None, the step moves away from the greedy action, or moves a continuous
            action towards its farthest bounds.
    """

    target: int | Callable[[Array], Array] | None = field(default=None, dtype=int, within=STEP)

    needs_gradients = True

    def check(self, env: Environment) -> None:
        """Checks that `target` is an action of `env`, and that an L0 attack has bounds."""
        check_target(self.target, env)
        check_l0_bounds(self, env)

    def __call__(self, key: PRNGKeyArray, q: Victim, observation: _Observation) -> _Observation:
        """Maximises the linearised loss: under L-infinity, `budget` times its gradient's sign."""

        def compute_loss(inputs: _Observation) -> Float[Array, ""]:
            distribution = q.distribution(inputs)
            if self.target is None:
                return compute_reversal_loss(distribution, distribution)
            target = resolve_target(self.target, observation, distribution.mode().shape)
            return distribution.target_loss(target)

        bounds = q.compute_perturbation_bounds(observation, jnp.inf)
        return self.threat.maximise_linear_loss(jax.grad(compute_loss)(observation), *bounds)


class PGD(Attack):
    """Projected gradient ascent from a random start (Madry et al. 2018).

    Attributes:
        loss: "cross_entropy" or "margin" against the greedy action, or "worst" to promote the
            action with the lowest score. For continuous actions, "cross_entropy" is the squared
            change of the action, and "worst" moves it towards its farthest bounds.
        steps: Number of gradient steps.
        draws: Number of samples of a NoisyNet's weights over which each step averages the loss.
            0 uses the mean weights.
    """

    loss: str = field(default="cross_entropy", static=True, choices=_PGD_LOSSES)
    steps: int = field(default=10, static=True, dtype=int, within=COUNT)
    draws: int = field(default=0, static=True, dtype=int, within=STEP)

    needs_gradients = True

    def check(self, env: Environment) -> None:
        """Checks that `loss` applies to the actions, and that an L0 attack has bounds."""
        if self.loss == "margin":
            env.check_discrete("loss='margin'", "use 'cross_entropy' or 'worst'")
        check_l0_bounds(self, env)

    def __call__(self, key: PRNGKeyArray, q: Victim, observation: _Observation) -> _Observation:
        """Computes the iterate with the highest loss."""
        clean = q.distribution(observation)

        def compute_loss(perturbation: _Observation, iteration: Int[Array, ""]) -> Float[Array, ""]:
            def compute_draw_loss(draw: Int[Array, ""] | None) -> Float[Array, ""]:
                perturbed = q.distribution(observation + perturbation, draw)
                return self._compute_objective(perturbed, clean)

            if not (q.noisy and self.draws):
                return compute_draw_loss(None)
            draws = iteration * self.draws + jnp.arange(self.draws)
            return jax.vmap(compute_draw_loss)(draws).mean()

        bounds = q.compute_perturbation_bounds(observation, jnp.inf)
        return maximise_loss(compute_loss, key, self.threat, bounds, self.steps)

    def _compute_objective(self, perturbed: Distribution, clean: Distribution) -> Float[Array, ""]:
        if self.loss == "cross_entropy":
            return perturbed.attack_loss(clean)
        if self.loss == "margin":
            return compute_margin_loss(perturbed.scores, clean.mode())
        if isinstance(clean, Gaussian):
            return compute_reversal_loss(perturbed, clean)
        # A logit of -inf masks its action, which no perturbation can promote.
        scores = jnp.where(jnp.isneginf(clean.scores), jnp.inf, clean.scores)
        return perturbed.target_loss(scores.argmin())


class Timed(PGD):
    """The strategically timed attack (Lin et al. 2017): `PGD` only where the action matters.

    Attributes:
        loss: As in `PGD`, but "worst" by default.
        threshold: The least range of the softmax of the scores, maximum minus minimum, at which
            to attack.
    """

    loss: str = field(default="worst", static=True, choices=_PGD_LOSSES)
    threshold: float = field(default=0.1, dtype=float, within=PROBABILITY)

    def check(self, env: Environment) -> None:
        """Checks that the actions are discrete, and what `PGD` checks."""
        env.check_discrete("Timed", "use PGD with a probability below 1")
        super().check(env)

    def __call__(self, key: PRNGKeyArray, q: Victim, observation: _Observation) -> _Observation:
        """Computes PGD's perturbation, or zero below the threshold."""
        is_skipped = jnp.ptp(jax.nn.softmax(q(observation))) < self.threshold
        return jnp.where(is_skipped, 0, super().__call__(key, q, observation))


class Surrogate(Protocol):
    """The part of `Policy` that `Transfer` uses."""

    @property
    def env(self) -> Environment:
        """The surrogate's environment."""

    @property
    def is_differentiable(self) -> bool:
        """Whether the surrogate has gradients."""

    def make_victim(self, key: PRNGKeyArray) -> Victim:
        """Builds the surrogate's white-box view.

        Args:
            key: PRNG key for a NoisyNet's weights.

        Returns:
            The surrogate's policy.
        """


class Transfer(FGSM):
    """A black-box attack: `FGSM` computed on another policy, with no query to the victim.

    Attributes:
        surrogate: A `Policy` for the same environment. It may have another `unit`.
    """

    surrogate: Surrogate

    needs_gradients = False

    def check(self, env: Environment) -> None:
        """Checks `target`, and that `surrogate` is a policy for `env`."""
        super().check(env)
        surrogate_env = getattr(self.surrogate, "env", None)
        if not isinstance(surrogate_env, Environment):
            actual = type(self.surrogate).__name__
        elif surrogate_env.name != env.name:
            actual = f"one for {surrogate_env.name}"
        elif not self.surrogate.is_differentiable:
            actual = "a function that returns a discrete action, which has no gradient"
        else:
            return
        raise InputError(
            f"surrogate must be a deep.Policy that was trained on {env.name}, got {actual}"
        )

    def __call__(self, key: PRNGKeyArray, q: Victim, observation: _Observation) -> _Observation:
        """Computes FGSM's perturbation for the surrogate, in the victim's unit."""
        return super().__call__(
            key, self.surrogate.make_victim(key).convert_unit(q.unit), observation
        )


class BitFlip(Attack):
    """A greedy L0 attack on binary observations, which flips the bit with the largest gradient.

    Attributes:
        budget: The largest number of flipped bits.
        norm: Always "l0".
    """

    budget: int = field(default=1, dtype=int, within=STEP)

    norm: str = field(default="l0", static=True, choices=("l0",))

    needs_gradients = True

    def check(self, env: Environment) -> None:
        """Checks that the observations of `env` are binary."""
        env.check_binary("use FGSM or PGD")

    def __call__(self, key: PRNGKeyArray, q: Victim, observation: _Observation) -> _Observation:
        """Flips one bit at a time, while a flip increases the linearised loss."""
        clean, flip_direction = q.distribution(observation), 1 - 2 * observation
        indices = jnp.arange(observation.size).reshape(observation.shape)

        def compute_loss(perturbation: _Observation) -> Float[Array, ""]:
            return compute_reversal_loss(q.distribution(observation + perturbation), clean)

        def flip_best_bit(_: Int[Array, ""], perturbation: _Observation) -> _Observation:
            gradient = jax.grad(compute_loss)(perturbation)
            gain = jnp.where(perturbation == 0, gradient * flip_direction, 0)
            is_flipped = (indices == gain.argmax()) & (gain > 0)
            flipped = jnp.where(is_flipped, flip_direction, perturbation)
            return jnp.where(jnp.isnan(gradient), jnp.nan, flipped)

        return jax.lax.fori_loop(0, self.budget, flip_best_bit, jnp.zeros_like(observation))


def check_l0_bounds(attack: Attack, env: Environment) -> None:
    """Raises InputError if `attack` has the L0 norm, and a feature of `env` is unbounded."""
    if attack.norm != "l0":
        return
    if not all(np.all(np.abs(bound) < _MAX_FINITE_BOUND) for bound in env.get_observation_bounds()):
        raise InputError(
            f"norm='l0' moves features to their bounds, but env={env.name} has an unbounded "
            "feature; use norm='linf' or 'l2'"
        )
