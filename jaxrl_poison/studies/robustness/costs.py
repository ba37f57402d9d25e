"""Sizes the searches from an estimate of their cost, so that results never depend on a clock.

Costs are in floating-point operations, of which one CPU core does about 3e10 a second. Work that
is not arithmetic is counted as the operations that take as long.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_poison.deep.attacks.actuators import Actuator, GradientActuator
from jaxrl_poison.deep.policies.policy import Policy

_PASS_OVERHEAD = 4_000
_STEP_OVERHEAD = 6_000
_STEP_COST_PER_FEATURE = 100
_HOST_STEP_COST = 1_000_000


class StepCosts(NamedTuple):
    """The costs of the parts of one attacked step.

    Attributes:
        network_pass: One forward or backward pass through the victim.
        env_step: One step of the environment.
    """

    network_pass: float
    env_step: float

    @classmethod
    def estimate(cls, policy: Policy) -> StepCosts:
        """Estimates the costs from the sizes of the actor and of an observation."""
        weights = jax.tree.leaves(policy.get_layers() or policy.weights)
        env_step = _STEP_OVERHEAD + _STEP_COST_PER_FEATURE * math.prod(policy.env.shape)
        env_step += 0 if policy.env.can_copy_state else _HOST_STEP_COST
        return cls(estimate_pass_cost(sum(map(np.size, weights))), env_step)

    def compute_total(self, actuator: Actuator) -> float:
        """Returns the cost of one step of the adversary's environment with `actuator`."""
        gradient_count = actuator.steps if isinstance(actuator, GradientActuator) else 0
        return (2 * gradient_count + 1 + bool(gradient_count)) * self.network_pass + self.env_step


def estimate_pass_cost(weight_count: int) -> float:
    """Returns the cost of one pass of one input through a dense network."""
    return 2 * weight_count + _PASS_OVERHEAD
