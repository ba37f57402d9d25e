"""The base class of attacks. An attack is written for one normalised observation."""

from collections.abc import Set
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrl_poison.deep.attacks.victim import Victim
from jaxrl_poison.deep.environments.base import Environment, EnvironmentState
from jaxrl_poison.deep.networks.distributions import Action
from jaxrl_poison.deep.threats import NORMS, Threat
from jaxrl_poison.deep.validation import check_channels, infer_channels
from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.validation import NON_NEGATIVE, PROBABILITY, STEP

_CHANNEL_HOOKS = {"observation": "__call__", "action": "perturb_action", "reward": "reward_change"}


class Step(NamedTuple):
    """The position of one environment in a run, for `Attack.perturb_observation`.

    Attributes:
        index: Index of the step, from 0: of the training run, summed over its parallel
            environments, or of the evaluation.
        episode_step: Index of the step in its episode, from 0.
        is_episode_start: Whether the observation is an episode's first.
        env_state: A copy of the environment's state, which `victim.env.step` can advance. It does
            not hold the random numbers of the future steps.
    """

    index: Int[Array, ""]  # type: ignore[assignment]  # It shadows `tuple.index`.
    episode_step: Int[Array, ""]
    is_episode_start: Bool[Array, ""]
    env_state: EnvironmentState


class Attack(Spec):
    """Base class of attacks, which are written for one environment.

    A stateless attack defines `__call__` or `reward_change`. One that needs state or the step
    defines `init` and `perturb_observation`, and one on actions defines `perturb_action`. The
    experiment, not the attack, enforces each budget and reports the largest perturbation.

    Attributes:
        budget: Epsilon: the largest `norm` of a perturbation of a normalised observation, and the
            largest absolute perturbation of a reward.
        probability: Probability that a step is attacked, independently of other steps.
        start: The first training step that may be attacked.
        norm: "linf" (the max norm), "l2", or "l0" (the number of changed entries). Defaults to a
            subclass's class attribute `norm`, or to "linf".
        action_budget: For continuous actions, the largest change of a component. For discrete ones,
            the largest share of an episode's steps so far whose action is replaced. Defaults to
            `budget`.
        needs_gradients: Class attribute: whether the attack differentiates the victim.
    """

    budget: float = field(dtype=float, within=NON_NEGATIVE)
    probability: float = field(default=1.0, dtype=float, within=PROBABILITY)
    start: int = field(default=0, dtype=int, within=STEP)
    norm: str = field(default=None, static=True)
    action_budget: float | None = field(default=None, dtype=float, within=NON_NEGATIVE)

    needs_gradients: ClassVar[bool] = False

    def __post_init__(self) -> None:
        # A dataclass ignores a subclass's unannotated `norm = "l2"`.
        if self.norm is None:
            object.__setattr__(self, "norm", type(self).norm or "linf")
        super().__post_init__()

    @property
    def threat(self) -> Threat:
        """The ball that contains each perturbation of a normalised observation."""
        return Threat(norm=self.norm, budget=self.budget)

    @property
    def action_threat(self) -> Threat:
        """The L-infinity ball of radius `action_budget`."""
        return Threat(budget=self.budget if self.action_budget is None else self.action_budget)

    @property
    def is_stateful(self) -> bool:
        """Whether the experiment keeps a state for the attack between steps."""
        return type(self).init is not Attack.init or "action" in self.active_channels

    def __call__(
        self, key: PRNGKeyArray, q: Victim, observation: Float[Array, " *shape"]
    ) -> Float[Array, " *shape"]:
        """Computes the perturbation of one observation.

        Args:
            key: PRNG key for this observation.
            q: The victim. `q(observation)` gives its Q-values, logits or continuous action.
            observation: Clean observation `[*shape]`, divided by `env.unit`.

        Returns:
            The perturbation `[*shape]`, in the same unit.
        """
        return jnp.zeros_like(observation)

    def init(self, key: PRNGKeyArray, env: Environment) -> PyTree:
        """Initialises the state of the attack on one environment.

        The state persists across episodes. Use `Step.is_episode_start` to reset it.

        Args:
            key: PRNG key for this environment.
            env: The environment.

        Returns:
            A pytree of arrays, whose structure, shapes and dtypes the hooks must keep.
        """
        return None

    def perturb_observation(
        self,
        state: PyTree,
        key: PRNGKeyArray,
        victim: Victim,
        observation: Float[Array, " *shape"],
        step: Step,
    ) -> tuple[PyTree, Float[Array, " *shape"]]:
        """Computes the perturbation of one observation. By default, it calls `__call__`.

        A stateful attack is called on every step, also where `probability` discards the result.

        Args:
            state: The attack's state.
            key: PRNG key for this observation.
            victim: The policy under attack, and its environment.
            observation: Clean observation `[*shape]`, divided by `env.unit`.
            step: The step's index, its position in the episode, and the environment's state.

        Returns:
            The new state, and the perturbation `[*shape]`.
        """
        return state, self(key, victim, observation)

    def perturb_action(
        self, state: PyTree, key: PRNGKeyArray, action: Action
    ) -> tuple[PyTree, Action]:
        """Replaces the action of one step. The agent is not told.

        Args:
            state: The attack's state, after this step's `perturb_observation`.
            key: PRNG key for this action.
            action: The action that the agent chose.

        Returns:
            The new state, and the action to execute.
        """
        return state, action

    def reward_change(
        self, observation: Float[Array, " *shape"], action: Action
    ) -> Float[Array, ""]:
        """Computes the perturbation of one training reward.

        Args:
            observation: Clean observation `[*shape]`, divided by `env.unit`.
            action: The action that the agent chose.

        Returns:
            A scalar that is added to the reward.
        """
        return jnp.float32(0)

    def check(self, env: Environment) -> None:
        """Checks that the attack applies to an environment.

        Args:
            env: The environment.

        Raises:
            InputError: If it does not.
        """

    @property
    def active_channels(self) -> Set[str]:
        """The signals that the attack perturbs: any of "observation", "action" and "reward".

        By default, those whose method the subclass defines. A subclass may declare the set as a
        class attribute or a property. The method of any other channel is never called.
        """
        stateful_channels = infer_channels(self, Attack, {"observation": "perturb_observation"})
        return infer_channels(self, Attack, _CHANNEL_HOOKS) | stateful_channels


class NoAttack(Attack):
    """The control condition, which perturbs nothing.

    Attributes:
        budget: Unused; defaults to 0.
        probability: Unused; defaults to 0.
    """

    budget: float = field(default=0.0, dtype=float, within=NON_NEGATIVE)
    probability: float = field(default=0.0, dtype=float, within=PROBABILITY)


def check_attack(attack: Attack, env: Environment) -> None:
    """Raises InputError if `attack` has an unknown norm or channel, or does not apply to `env`."""
    if attack.norm not in NORMS:
        raise InputError(
            f"{type(attack).__name__}.norm must be one of {format_items(NORMS)}, "
            f"not {attack.norm!r}"
        )
    check_channels(attack, attack.active_channels, _CHANNEL_HOOKS)
    attack.check(env)
