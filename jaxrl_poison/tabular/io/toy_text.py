"""Reads the transition table of a Gymnasium toy-text environment."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.construction.labels import make_default_labels
from jaxrl_poison.tabular.construction.outcomes import Outcomes
from jaxrl_poison.tabular.io.sources import ParsedModel

if TYPE_CHECKING:
    import gymnasium

# These override `step` or `reset`, but change no state, action, reward or termination.
_TRANSPARENT_WRAPPERS = (
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Autoreset"),
    *("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"),
)


def read_environment(env: gymnasium.Env | str) -> ParsedModel:
    """Reads the transition table `P` of an environment, and applies its reward wrappers.

    Args:
        env: A toy-text environment, or its Gymnasium ID.

    Returns:
        The outcomes, and the initial state distribution if the environment exposes one.

    Raises:
        InputError: If the environment has no transition table, or the table does not describe its
            dynamics.
    """
    import gymnasium

    if isinstance(env, str):
        try:
            env = gymnasium.make(env)
        except (gymnasium.error.Error, ImportError, ValueError) as error:
            raise InputError(" ".join(str(error).split())) from None
    base_env = env.unwrapped
    if not hasattr(base_env, "P"):
        raise InputError(
            "the environment has no transition table P; use a toy-text environment such as "
            "FrozenLake-v1"
        )
    if getattr(base_env, "fickle_passenger", False):
        raise InputError(
            "the transition table does not model fickle_passenger=True; set it to False"
        )
    rows = [
        (state, action, *outcome)
        for state, outcomes_by_action in base_env.P.items()
        for action, action_outcomes in outcomes_by_action.items()
        for outcome in action_outcomes
    ]
    state, action, probability, successor, reward, done = map(np.array, zip(*rows, strict=True))
    for transform in _get_reward_transforms(env):
        reward = _transform_rewards(transform, reward)
    num_states, terminates = base_env.observation_space.n, done.astype(bool)
    start = getattr(base_env, "initial_state_distrib", None)
    # The table also lists transitions from states that are only entered on termination.
    terminal_states = np.setdiff1d(successor[terminates], successor[~terminates])
    is_terminal = np.isin(np.arange(num_states), terminal_states)
    if start is not None:
        is_terminal &= np.asarray(start) == 0
    is_used = ~is_terminal[state]
    outcomes = Outcomes(
        states=make_default_labels(num_states),
        actions=make_default_labels(base_env.action_space.n),
        sense="reward",
        state=state[is_used],
        action=action[is_used],
        successor=successor[is_used],
        probability=probability[is_used].astype(float),
        payoff=reward[is_used].astype(float),
        terminates=terminates[is_used],
    )
    return ParsedModel(outcomes, start=start)


def _get_reward_transforms(env: gymnasium.Env) -> list[Callable[[float], float]]:
    """Returns the reward wrappers' functions, innermost first, and rejects other wrappers."""
    from gymnasium import Wrapper, wrappers

    transparent_types = [Wrapper, *(getattr(wrappers, name) for name in _TRANSPARENT_WRAPPERS)]
    transparent_methods = [(wrapper.step, wrapper.reset) for wrapper in transparent_types]
    transforms = []
    while isinstance(env, Wrapper):
        wrapper_type = type(env)
        if wrapper_type in (wrappers.TransformReward, wrappers.ClipReward):
            transforms.append(env.reward)
        elif (wrapper_type.step, wrapper_type.reset) not in transparent_methods:
            raise InputError(
                f"the wrapper {wrapper_type.__name__} may make the dynamics differ from the "
                "transition table; use TransformReward for a function of the reward, or pass "
                "env.unwrapped"
            )
        env = env.env
    return transforms[::-1]


def _transform_rewards(
    transform: Callable[[float], float], reward: Float[np.ndarray, " outcomes"]
) -> Float[np.ndarray, " outcomes"]:
    first, second = (
        np.array([float(transform(value)) for value in reward.tolist()]) for _ in range(2)
    )
    if not np.array_equal(first, second, equal_nan=True):
        raise InputError(
            "the function of TransformReward is random or stateful; pass one that depends only on "
            "the reward"
        )
    return first
