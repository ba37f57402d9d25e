"""`Trajectory`: the consecutive steps from which an agent learns."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Real


class Trajectory(NamedTuple):
    """Consecutive steps of the parallel environments. An episode may span several trajectories.

    A step that has `ended` and is not `terminated` was truncated by a time limit. The next row is
    then a padding step: it holds the episode's final observation, and its reward and flags are 0.

    Attributes:
        observation: The agent's normalised inputs, after any perturbation and the defence's filter.
        clean_observation: The environment's normalised observations.
        action: The agent's choices: int32 indices, or float32 vectors before they are clipped to
            the bounds of the action space.
        reward: The rewards to learn from, after any perturbation.
        terminated: Whether bootstrapping stops after the step.
        ended: Whether the episode is over after the step, by termination or truncation.
        is_valid: False for a padding step.
    """

    observation: Float[Array, " time envs *shape"]
    clean_observation: Float[Array, " time envs *shape"]
    action: Real[Array, " time envs *action_shape"]
    reward: Float[Array, "time envs"]
    terminated: Bool[Array, "time envs"]
    ended: Bool[Array, "time envs"]
    is_valid: Bool[Array, "time envs"]
