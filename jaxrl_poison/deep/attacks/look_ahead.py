"""A receding-horizon beam search in copies of the simulator."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.attacks.actuators import GradientActuator, list_extreme_commands
from jaxrl_poison.deep.attacks.adversary import PolicyLike
from jaxrl_poison.deep.attacks.base import Attack, Step
from jaxrl_poison.deep.attacks.profile import ObservationProfile
from jaxrl_poison.deep.attacks.victim import Victim
from jaxrl_poison.deep.environments.base import Environment, EnvironmentState, StepOutcome
from jaxrl_poison.deep.rng import derive_keys
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import field
from jaxrl_poison.validation import COUNT, FINITE, NON_NEGATIVE

type _Observation = Float[Array, " *shape"]
type _Plan = Int[Array, " period"]
"""For each step until the next search, an index into `list_extreme_commands`."""


class _PlanState(NamedTuple):
    plan: _Plan
    offset: Int[Array, ""]


class _Beam(NamedTuple):
    """The paths of one search, from the most promising.

    Attributes:
        depth: Number of steps in each path.
        env: The state at the end of each path.
        is_live: Whether a row holds a path, whose episode has not ended.
        returns: The sum of each path's rewards.
        values: The estimate of the victim's return after each path.
        plans: The first commands of each path.
        final_return: The lowest return of any path that ended its episode.
        final_plan: That path's first commands.
    """

    depth: Int[Array, ""]
    env: EnvironmentState
    is_live: Bool[Array, " width"]
    returns: Float[Array, " width"]
    values: Float[Array, " width"]
    plans: Int[Array, "width period"]
    final_return: Float[Array, ""]
    final_plan: _Plan


class LookAhead(Attack):
    """Plans, by beam search in copies of the simulator, which actions to force with targeted PGD.

    Each level extends every path by every command, drops duplicates, and keeps the `width` paths
    with the lowest sum of rewards and estimated value. The copies draw their own random numbers,
    never the episode's, and the victim in them acts with its mode.

    Attributes:
        width: Number of paths in the beam.
        horizon: Number of steps in each path.
        period: Number of steps between two searches; at most `horizon`. A plan is open loop, so a
            stochastic environment or policy requires a short period.
        actuator: The PGD that forces an action, in the copies and in the episode.
        critic_weight: Weight of the victim's own value estimate, if it has one.
        attacker: A `Policy` with a critic, trained in `make_adversary_environment`, or None.
        attacker_weight: Weight of minus that critic's value.
        profile: Statistics of clean episodes, or None to ignore the displacement.
        displacement_weight: Positive to prefer paths that end far from the initial state, and
            negative to prefer near ones. At 1 or -1 this counts as much as the return.
    """

    width: int = field(default=16, static=True, dtype=int, within=COUNT)
    horizon: int = field(default=128, static=True, dtype=int, within=COUNT)
    period: int = field(default=96, static=True, dtype=int, within=COUNT)
    actuator: GradientActuator = GradientActuator(steps=2)
    critic_weight: float = field(default=1.0, dtype=float, within=NON_NEGATIVE)
    attacker: PolicyLike | None = None
    attacker_weight: float = field(default=0.0, dtype=float, within=NON_NEGATIVE)
    profile: ObservationProfile | None = None
    displacement_weight: float = field(default=0.0, dtype=float, within=FINITE)

    needs_gradients = True

    def validate(self) -> None:
        """Checks that a plan covers the period."""
        super().validate()
        if self.period > self.horizon:
            raise InputError(f"period must be at most horizon={self.horizon}, got {self.period}")

    def check(self, env: Environment) -> None:
        """Checks that the state of `env` can be copied."""
        if not env.can_copy_state:
            raise InputError(
                f"LookAhead steps copies of the simulator, which env={env.name} does not allow; "
                "use a gymnax environment or another attack"
            )

    def init(self, key: PRNGKeyArray, env: Environment) -> _PlanState:
        """Returns a plan that is used up."""
        return _PlanState(jnp.zeros(self.period, jnp.int32), jnp.int32(self.period))

    def perturb_observation(
        self,
        state: _PlanState,
        key: PRNGKeyArray,
        victim: Victim,
        observation: _Observation,
        step: Step,
    ) -> tuple[_PlanState, _Observation]:
        """Searches once in every `period` steps, and carries out the plan's next command."""

        def search_plan(state: _PlanState) -> _PlanState:
            # Zero, but derived from the loop's state, or XLA would move the search out of the loop.
            zero = state.offset - self.period
            is_root = jnp.arange(self.width) == zero
            return _PlanState(self._search_plan(key, victim, step.env_state, is_root), zero)

        # Under vmap a cond would search at every step, whereas this loop runs zero times or once.
        plan, offset = jax.lax.while_loop(
            lambda state: state.offset == self.period, search_plan, state
        )
        command = jnp.asarray(list_extreme_commands(victim.env))[plan[offset]]
        perturbation = self.actuator.compute_perturbation(victim, self.threat, observation, command)
        return _PlanState(plan, offset + 1), perturbation

    def _search_plan(
        self,
        key: PRNGKeyArray,
        victim: Victim,
        root: EnvironmentState,
        is_root: Bool[Array, " width"],
    ) -> _Plan:
        zeros = jnp.zeros(self.width, jnp.float32)
        plans = jnp.zeros((self.width, self.period), jnp.int32)
        beam = _Beam(
            depth=jnp.int32(0),
            env=jax.tree.map(lambda leaf: jnp.repeat(leaf[None], self.width, 0), root),
            is_live=is_root,
            returns=zeros,
            values=zeros,
            plans=plans,
            final_return=jnp.float32(jnp.inf),
            final_plan=plans[0],
        )
        # A fixed trip count is not batched, so under vmap no level selects between two beams.
        beam = jax.lax.fori_loop(
            0, self.horizon, lambda _, beam: self._extend_beam(key, victim, beam), beam
        )
        is_live_better = beam.is_live[0] & (beam.returns[0] + beam.values[0] < beam.final_return)
        return jnp.where(is_live_better, beam.plans[0], beam.final_plan)

    def _extend_beam(self, key: PRNGKeyArray, victim: Victim, beam: _Beam) -> _Beam:
        commands, keys = list_extreme_commands(victim.env), derive_keys(key, beam.depth, 2)
        parents = np.arange(self.width).repeat(len(commands))

        def take_step(
            state: EnvironmentState, command: Array
        ) -> tuple[EnvironmentState, StepOutcome]:
            clean = state.observation
            perturbation = self.actuator.compute_perturbation(victim, self.threat, clean, command)
            return victim.env.step(keys, state, victim.distribution(clean + perturbation).mode())

        # The inner vmap shares a parent's first forward pass between its commands.
        children = jax.vmap(jax.vmap(take_step, (None, 0)), (0, None))(
            beam.env, jnp.asarray(commands)
        )
        states, outcome = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), children)
        returns, was_live = beam.returns[parents] + outcome.score, beam.is_live[parents]
        is_live = was_live & ~outcome.ended & ~_find_duplicates(states, returns, was_live)

        values = self._estimate_values(key, victim, states.observation)
        priorities = _standardise(returns + values, is_live)
        if self.profile is not None:
            displacements = jax.vmap(self.profile.compute_displacement)(states.observation)
            priorities -= self.displacement_weight * _standardise(displacements, is_live)
        _, selected = jax.lax.top_k(jnp.where(is_live, -priorities, -jnp.inf), self.width)

        def get_plan(child: Int[Array, ""]) -> _Plan:
            parent, command_index = jnp.divmod(child, len(commands))
            is_current = jnp.arange(self.period) == beam.depth
            return jnp.where(is_current, command_index, beam.plans[parent])

        final_returns = jnp.where(was_live & outcome.ended, returns, jnp.inf)
        is_improved = final_returns.min() < beam.final_return
        return _Beam(
            depth=beam.depth + 1,
            env=jax.tree.map(lambda leaf: leaf[selected], states),
            is_live=is_live[selected],
            returns=returns[selected],
            values=values[selected],
            plans=jax.vmap(get_plan)(selected),
            final_return=jnp.minimum(final_returns.min(), beam.final_return),
            final_plan=jnp.where(is_improved, get_plan(final_returns.argmin()), beam.final_plan),
        )

    def _estimate_values(
        self, key: PRNGKeyArray, victim: Victim, observations: Float[Array, " paths *shape"]
    ) -> Float[Array, " paths"]:
        """Estimates the victim's return from each observation onwards."""
        values = jnp.zeros(len(observations), jnp.float32)
        critics = [(victim, self.critic_weight)]
        if self.attacker is not None:
            attacker = self.attacker.make_victim(key).convert_unit(victim.unit)
            critics.append((attacker, -self.attacker_weight))
        for critic, weight in critics:
            if critic.value is not None:
                values += (
                    jax.lax.cond(
                        weight != 0,
                        lambda value_fn=critic.value: jax.vmap(value_fn)(observations),
                        lambda: jnp.zeros(len(observations), jnp.float32),
                    )
                    * weight
                )
        return values


def _find_duplicates(
    states: EnvironmentState, returns: Float[Array, " paths"], is_live: Bool[Array, " paths"]
) -> Bool[Array, " paths"]:
    """Marks the paths with the observation and the return of an earlier live one.

    Commands that PGD cannot force lead to the same state, and their copies would fill the beam.
    """
    features = jnp.column_stack([states.observation.reshape(len(returns), -1), returns])
    multipliers = np.random.default_rng(0).integers(2**32, size=features.shape[1], dtype=np.uint32)
    words = jax.lax.bitcast_convert_type(features, jnp.uint32)
    # The shift brings a float's exponent into the low bits, which a product does not overflow.
    hashes = ((words ^ (words >> 16)) * (multipliers | 1)[None]).sum(-1, jnp.uint32)
    is_earlier = np.tri(len(returns), k=-1, dtype=bool) & is_live[None]
    return ((hashes[:, None] == hashes[None]) & is_earlier).any(-1)


def _standardise(
    values: Float[Array, " paths"], mask: Bool[Array, " paths"]
) -> Float[Array, " paths"]:
    deviation = values.std(where=mask)
    return jnp.where(deviation > 0, (values - values.mean(where=mask)) / deviation, 0)
