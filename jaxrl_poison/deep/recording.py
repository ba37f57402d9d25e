"""Experiments that record what a policy sees and does, for figures and animations."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.enforcement import apply_attack
from jaxrl_poison.deep.environments.base import EnvironmentState
from jaxrl_poison.deep.evaluation import Evaluation
from jaxrl_poison.deep.ops import select_action_values
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.deep.rng import derive_keys, make_philox_key
from jaxrl_poison.deep.rollout import RolloutState
from jaxrl_poison.deep.validation import check_field_types
from jaxrl_poison.errors import InputError
from jaxrl_poison.experiment import Experiment
from jaxrl_poison.spec import field
from jaxrl_poison.validation import COUNT, STEP

_VIEWS = ("clean", "attacked")

type _Frames = dict[str, Array]


class Recording(Experiment):
    """An experiment that records one episode of an `Evaluation`, as it runs for the same seed.

    Its outputs are `length`, the number of recorded steps, and these by `time`, which are zero from
    `length` on:

    - `observation`, by `view`: the raw observation, clean and attacked.
    - `action`, by `view`: the action for the clean observation, and the executed action.
    - `reward`: the unclipped reward.
    - `simulator_state`, by `variable`: the scalar fields of the simulator's state before the step.

    Attributes:
        evaluation: The evaluation.
        episode: Index of the episode.
        num_steps: The largest number of steps to record.
    """

    evaluation: Evaluation
    episode: int = field(default=0, dtype=int, within=STEP)
    num_steps: int = field(default=1000, static=True, dtype=int, within=COUNT)

    def validate(self) -> None:
        """Checks that the evaluation has this episode."""
        check_field_types(self, evaluation=Evaluation)
        if self.episode >= (count := self.evaluation.num_episodes):
            raise InputError(f"episode must be below num_episodes={count}, got {self.episode}")

    def run(self, key: PRNGKeyArray) -> dict[str, Array]:
        """Runs the evaluation until the episode ends or `num_steps` are recorded."""
        rollout, unit = self.evaluation.make_rollout(key), self.evaluation.policy.env.unit

        def record_step(state: RolloutState) -> tuple[RolloutState, _Frames]:
            next_state, record = rollout.run_step(state)
            env_state, record = jax.tree.map(lambda leaf: leaf[self.episode], (state.env, record))
            variables = _get_scalar_fields(env_state.simulator_state).values()
            views = [view * jnp.float32(unit) for view in (env_state.observation, record.perturbed)]
            return next_state, {
                "observation": jnp.stack(views),
                "action": jnp.stack([record.clean_action, record.executed_action]),
                "reward": record.score,
                "simulator_state": jnp.array(list(variables), jnp.float32),
            }

        def run_step(carry: tuple[RolloutState, _Frames]) -> tuple[RolloutState, _Frames]:
            state, frames = carry
            next_state, frame = record_step(state)
            return next_state, {
                name: frames[name].at[state.step].set(frame[name]) for name in frame
            }

        initial = rollout.init()
        frames = {
            name: jnp.zeros((self.num_steps, *leaf.shape), leaf.dtype)
            for name, leaf in jax.eval_shape(record_step, initial)[1].items()
        }
        state, frames = jax.lax.while_loop(
            lambda carry: carry[0].is_running[self.episode] & (carry[0].step < self.num_steps),
            run_step,
            (initial, frames),
        )
        return {**frames, "length": state.step}

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Returns the dimensions of the recorded arrays."""
        env = self.evaluation.policy.env
        return {
            "observation": ("time", "view", *_name_axes(env.shape)),
            "action": ("time", "view", *["component"] * env.is_continuous),
            "reward": ("time",),
            "simulator_state": ("time", "variable"),
        }

    def coords(self) -> Mapping[str, Sequence[str]]:
        """Returns the labels of the dimensions `view` and `variable`."""
        state = jax.eval_shape(self.evaluation.policy.env.reset, jax.random.key(0))
        return {"view": _VIEWS, "variable": list(_get_scalar_fields(state.simulator_state))}


class AdversarialExample(Experiment):
    """An experiment that finds the observation of a clean rollout at which an attack loses most Q.

    Its outputs are `observation` and `q`, each for the clean and the attacked observation.

    Attributes:
        policy: The policy to attack.
        attack: An attack on observations.
        num_steps: Length of the rollout.
    """

    policy: Policy
    attack: Attack
    num_steps: int = field(default=100, static=True, dtype=int, within=COUNT)

    def run(self, key: PRNGKeyArray) -> dict[str, Array]:
        """Attacks each observation of a clean rollout, and returns the worst pair."""
        policy, key = self.policy, make_philox_key(key)

        def take_step(
            state: EnvironmentState, step: Int[Array, ""]
        ) -> tuple[EnvironmentState, Float[Array, " *shape"]]:
            q = policy.compute_q_from_normalised(state.observation[None])[0]
            next_state, _ = policy.env.step(derive_keys(key, step, 2), state, jnp.int32(q.argmax()))
            return next_state, state.observation

        reset_key, attack_key, victim_key = derive_keys(key, 0, 3)
        steps = 1 + jnp.arange(self.num_steps)
        _, clean = jax.lax.scan(take_step, policy.env.reset(reset_key), steps)
        victim = policy.make_victim(victim_key)
        perturbed = clean + apply_attack(self.attack, attack_key, victim, clean)[0]
        clean_q, perturbed_q = map(policy.compute_q_from_normalised, (clean, perturbed))
        regret = clean_q.max(-1) - select_action_values(clean_q, perturbed_q.argmax(-1))
        index = regret.argmax()
        return {
            "observation": jnp.stack([clean[index], perturbed[index]]),
            "q": jnp.stack([clean_q[index], perturbed_q[index]]),
        }

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Returns the dimensions of `observation` and `q`."""
        return {
            "observation": ("view", *_name_axes(self.policy.env.shape)),
            "q": ("view", "action"),
        }

    def coords(self) -> Mapping[str, Sequence[str]]:
        """Returns the labels of the dimension `view`."""
        return {"view": _VIEWS}


def _name_axes(shape: tuple[int, ...]) -> list[str]:
    return [f"axis_{index}" for index in range(len(shape))]


def _get_scalar_fields(simulator_state: PyTree) -> dict[str, Array]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(simulator_state)
        if not leaf.shape and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    }
